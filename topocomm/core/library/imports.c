#define _GNU_SOURCE
#include "imports.h"

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
enum { CALLED = R_X86_64_JUMP_SLOT, REFERRED_TO = R_X86_64_GLOB_DAT, STORED = R_X86_64_64 };
#elif defined(__aarch64__)
enum { CALLED = R_AARCH64_JUMP_SLOT, REFERRED_TO = R_AARCH64_GLOB_DAT, STORED = R_AARCH64_ABS64 };
#else
/* No import is changed, so no program is reached. */
enum { CALLED = -1, REFERRED_TO = -1, STORED = -1 };
#endif

static const Elf64_Phdr *segment_of(const Object *object, unsigned type, const void *address) {
    for (const Elf64_Phdr *each = object->dlpi_phdr; each < object->dlpi_phdr + object->dlpi_phnum; each++)
        if (each->p_type == type && (!address || (uintptr_t)address - object->dlpi_addr - each->p_vaddr < each->p_memsz)) return each;
    return NULL;
}

bool holds_address(const Object *object, const void *address) { return segment_of(object, PT_LOAD, address); }

static uintptr_t value_of(const Object *object, int tag) {
    const Elf64_Phdr *dynamic = segment_of(object, PT_DYNAMIC, NULL);
    for (const Elf64_Dyn *each = dynamic ? (void *)(object->dlpi_addr + dynamic->p_vaddr) : NULL; each && each->d_tag; each++)
        if (each->d_tag == tag) return each->d_un.d_val;
    return 0;
}

/* The loader adds the object's base to these, unless it cannot write to them. */
static const void *table_of(const Object *object, int tag) {
    const uintptr_t value = value_of(object, tag);
    return (void *)(value && value < object->dlpi_addr ? object->dlpi_addr + value : value);
}

bool has_soname(const Object *object, const char *name) {
    const uintptr_t offset = value_of(object, DT_SONAME);
    return offset && strcmp((const char *)table_of(object, DT_STRTAB) + offset, name) == 0;
}

static void overwrite(const Object *object, void **slot, void *function) {
    const uintptr_t page_bytes = getpagesize(), page = (uintptr_t)slot & -page_bytes;
    const Elf64_Phdr *guarded = segment_of(object, PT_GNU_RELRO, slot);
    /* The loader leaves a last, partly filled page writable. */
    const bool is_read_only = guarded && page + page_bytes <= object->dlpi_addr + guarded->p_vaddr + guarded->p_memsz;
    if (!(segment_of(object, PT_LOAD, slot)->p_flags & PF_W)) return;
    if (is_read_only && mprotect((void *)page, page_bytes, PROT_READ | PROT_WRITE)) return;
    __atomic_store_n(slot, function, __ATOMIC_RELEASE);
    if (is_read_only) mprotect((void *)page, page_bytes, PROT_READ);
}

static void substitute_among(const Object *object, const Elf64_Rela *table, size_t first, size_t bytes, Substitute substitute) {
    const Elf64_Sym *symbols = table_of(object, DT_SYMTAB);
    const char *names = table_of(object, DT_STRTAB);
    for (size_t i = first; table && i < bytes / sizeof *table; i++) {
        const int type = ELF64_R_TYPE(table[i].r_info);
        const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(table[i].r_info)];
        if ((type != CALLED && type != REFERRED_TO && type != STORED) || symbol->st_shndx != SHN_UNDEF) continue;
        void **slot = (void **)(object->dlpi_addr + table[i].r_offset);
        if (type != CALLED && !*slot) continue;
        void *function = substitute(names + symbol->st_name, type == CALLED ? NULL : *slot);
        if (function && function != *slot) overwrite(object, slot, function);
    }
}

void substitute_imports(const Object *object, Substitute substitute) {
    substitute_among(object, table_of(object, DT_JMPREL), 0, value_of(object, DT_PLTRELSZ), substitute);
    /* The first ones, which are most, name no symbol. */
    substitute_among(object, table_of(object, DT_RELA), value_of(object, DT_RELACOUNT), value_of(object, DT_RELASZ), substitute);
}
