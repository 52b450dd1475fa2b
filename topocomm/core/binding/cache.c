/* The call cache. */
#include "binding.h"

struct CacheEntry {
    uint64_t key;
    const Prepared *prepared;
};

static uint64_t bits_of(const CallKey *key) {
    const uint64_t size = key->size_class ? 64 - __builtin_clzll(key->size_class) : 0;
    return (uint64_t)key->root << 32 | size << 24 | key->type << 16 | key->op << 8 | key->collective << 3 | key->is_async << 2 |
           key->is_in_heap << 1 | key->is_captured;
}

/* The entry with this key, or else the empty one where it belongs. */
static struct CacheEntry *entry_for(const CallCache *cache, uint64_t key) {
    size_t at = mix(0, key) >> 32 & (cache->capacity - 1);
    while (cache->entries[at].prepared && cache->entries[at].key != key) at = (at + 1) & (cache->capacity - 1);
    return &cache->entries[at];
}

const Prepared *cache_find(const CallCache *cache, const CallKey *key) {
    return cache->count ? entry_for(cache, bits_of(key))->prepared : NULL;
}

bool cache_add(CallCache *cache, const CallKey *key, const Prepared *prepared) {
    if (2 * cache->count >= cache->capacity) {
        CallCache larger = {NULL, cache->capacity ? 2 * cache->capacity : 64, cache->count};
        if (!(larger.entries = PyMem_Calloc(larger.capacity, sizeof(struct CacheEntry)))) return false;
        for (size_t i = 0; i < cache->capacity; i++)
            if (cache->entries[i].prepared) *entry_for(&larger, cache->entries[i].key) = cache->entries[i];
        PyMem_Free(cache->entries);
        *cache = larger;
    }
    struct CacheEntry *entry = entry_for(cache, bits_of(key));
    cache->count += !entry->prepared;
    *entry = (struct CacheEntry){bits_of(key), prepared};
    return true;
}

void cache_clear(CallCache *cache) {
    PyMem_Free(cache->entries);
    *cache = (CallCache){0};
}
