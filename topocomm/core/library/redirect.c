/* Puts this library between a program and the NCCL that the program loads by its own means.
 *
 * Each loaded object gets our functions in place of those that it imports from NCCL. It also gets our dlsym, which gives
 * our functions to a program that opens NCCL by its name or path. Objects that are loaded later are found
 * there too, and as they start. dlopen itself cannot be wrapped, as it searches on behalf of its caller. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "imports.h"
#include "messages.h"
#include "nccl.h"

struct RealNccl real;

#define ENTRY_OF(name) {#name, name, (void **)&real.name},
static const struct Function {
    const char *name;
    void *own, **real;
} functions[] = {FOR_EACH_FUNCTION(ENTRY_OF){NULL}};

static atomic_bool is_bound, is_disabled;

static const struct Function *function_named(const char *name) {
    for (const struct Function *each = functions; is_bound && strncmp(name, "nccl", 4) == 0 && each->name; each++)
        if (strcmp(each->name, name) == 0) return *each->real ? each : NULL;
    return NULL;
}

/* Another library's communicators must never reach NCCL. A program that is not relocatable may have a stub of that name. */
static const char *library_in_front(void) {
    void *first = dlsym(RTLD_DEFAULT, "ncclCommInitRank");
    Dl_info found;
    const Elf64_Sym *symbol;
    if (!first || first == real.ncclCommInitRank || !dladdr1(first, &found, (void **)&symbol, RTLD_DL_SYMENT)) return NULL;
    return symbol && symbol->st_shndx != SHN_UNDEF ? found.dli_fname : NULL;
}

static void bind_nccl(void) {
    void *library = dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD);
    Dl_info found;
    if (!library) return;
    for (const struct Function *each = functions; each->name; each++) *each->real = dlsym(library, each->name);
    real.ncclCommCount = dlsym(library, "ncclCommCount");
    real.ncclCommUserRank = dlsym(library, "ncclCommUserRank");
    real.ncclCommCuDevice = dlsym(library, "ncclCommCuDevice");
    const char *other = library_in_front();
    if (!other && real.ncclCommSplit && dladdr(real.ncclCommSplit, &found))
        real.path = realpath(found.dli_fname, NULL) ?: found.dli_fname, is_bound = true;
    else if (!atomic_exchange(&is_disabled, true))
        other ? warn("this program is not reached, as %s stands in front of NCCL.", other)
              : warn("this program is not reached, as its NCCL is older than 2.18.");
    dlerror();
}

static void *look_up(void *handle, const char *name);

static void *substitute(const char *name, void *current) {
    if (name[0] == 'd' && strcmp(name, "dlsym") == 0) return !current || current == dlsym ? look_up : NULL;
    const struct Function *function = function_named(name);
    return function && (!current || current == *function->real) ? function->own : NULL;
}

/* The loader's list of objects at some moment. New ones join at its end. */
typedef struct {
    unsigned long long loads, unloads;
    int count, position;
    bool has_nccl, is_bound;
} Listing;

/* The loader's lock guards this: only its callbacks use it. */
static Listing redirected;

static int list_object(Object *object, size_t size, void *data) {
    Listing *listing = data;
    (void)size;
    if (object->dlpi_adds == redirected.loads && object->dlpi_subs == redirected.unloads) return 1;
    listing->loads = object->dlpi_adds, listing->unloads = object->dlpi_subs, listing->count++;
    listing->has_nccl |= !is_bound && has_soname(object, "libnccl.so.2");
    return 0;
}

static int redirect_object(Object *object, size_t size, void *data) {
    Listing *listing = data;
    (void)size;
    if (object->dlpi_subs != listing->unloads) return -1;
    const bool is_new =
        listing->position >= redirected.count || listing->unloads != redirected.unloads || listing->is_bound != redirected.is_bound;
    if (is_new && !holds_address(object, &redirected)) substitute_imports(object, substitute);
    if (++listing->position < listing->count) return 0;
    redirected = *listing;
    return 1;
}

static void redirect_new_objects(void) {
    Listing listing;
    do {
        listing = (Listing){0};
        if (dl_iterate_phdr(list_object, &listing)) return;
        /* Another thread may still be relocating an object that is listed. This waits for it. */
        dladdr(&redirected, &(Dl_info){0});
        if (listing.has_nccl && !is_disabled) bind_nccl();
        listing.is_bound = is_bound;
    } while (dl_iterate_phdr(redirect_object, &listing) < 0);
}

/* Null unless the program is looking for one of our functions. */
static __attribute__((noinline)) void *own_function(void *handle, const char *name) {
    static atomic_bool has_warned;
    redirect_new_objects();
    const struct Function *function = function_named(name);
    void *found = function ? dlsym(handle, name) : NULL;
    Dl_info other;
    if (found && found == *function->real) return function->own;
    if (found && handle != RTLD_DEFAULT && dladdr(found, &other) && !atomic_exchange(&has_warned, true))
        warn("the calls of %s are not reached. Only the first NCCL of a program is, and that is %s.", other.dli_fname, real.path);
    return NULL;
}

/* It must end with a jump, as dlsym tells by its return address on whose behalf to search. */
static __attribute__((optimize("O2"), no_sanitize("address", "thread"))) void *look_up(void *handle, const char *name) {
    void *own = handle == RTLD_NEXT ? NULL : own_function(handle, name);
    if (own) return own;
    return dlsym(handle, name);
}

/* The start-up code of every object calls this hook of gprof's, if it exists, before that object's constructors. */
__attribute__((visibility("default"))) void __gmon_start__(void) {
    if (is_bound) redirect_new_objects();
}

/* For Python, which loads this library while it runs. */
__attribute__((visibility("default"))) void topocomm_enable(void) { redirect_new_objects(); }

__attribute__((constructor)) static void enable_if_preloaded(void) {
    if (is_switched_on("TOPOCOMM")) redirect_new_objects();
}
