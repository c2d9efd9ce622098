#include "rebind.h"

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#include "libc_compat.h"

enum { MAX_REFERENCES = 16384, MAX_LIBRARIES = 2048, ALL_REWRITTEN = -1 };

/* These are the relocations of a call, of an address in the global offset table, and of an
 * address in any other data. */
#ifdef __aarch64__
enum { CALL = R_AARCH64_JUMP_SLOT, GLOBAL = R_AARCH64_GLOB_DAT, DATA = R_AARCH64_ABS64 };
#else
enum { CALL = R_X86_64_JUMP_SLOT, GLOBAL = R_X86_64_GLOB_DAT, DATA = R_X86_64_64 };
#endif

/* This is a reference to rewrite. A sealed one is on a page that the loader has made read-only
 * (RELRO). */
struct reference {
    uintptr_t address;
    const struct binding *binding;
    bool sealed;
};

/* This lists the libraries already searched for a scope. A search of TensorFlow's is slow. */
struct visited {
    uintptr_t bases[MAX_LIBRARIES];
    size_t count;
    unsigned long long changes;
};

/* TensorFlow has hundreds of thousands of references, too many to compare with every binding. A
 * number can be in one of these sets only if the flag for its remainder is set. */
enum { FILTER_SIZE = 1021 };
struct filters {
    bool addresses[FILTER_SIZE], lengths[FILTER_SIZE];
};

struct search {
    struct binding *bindings;
    size_t count, found;
    enum scope scope;
    unsigned long long changes; /* when every library was known to be relocated */
    const void *python;         /* an address in the interpreter */
    struct filters filters;     /* of the bindings' real addresses, and their names' lengths */
};

static struct reference references[MAX_REFERENCES];
static struct visited searched[SCOPES];

struct library {
    uintptr_t base, end, read_only_start, read_only_end;
    const Elf64_Dyn *dynamic;
    const Elf64_Sym *symbols;
    const char *strings;
};

static uintptr_t dynamic_value(const struct library *library, Elf64_Sxword tag) {
    for (const Elf64_Dyn *entry = library->dynamic; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag) return entry->d_un.d_val;
    return 0;
}

/* glibc relocates these addresses in place, except in a read-only dynamic section. */
static const void *dynamic_address(const struct library *library, Elf64_Sxword tag) {
    uintptr_t value = dynamic_value(library, tag);
    return (const void *)(value && value < library->base ? value + library->base : value);
}

static bool is_tensorflow(const struct library *library) {
    for (const Elf64_Dyn *entry = library->dynamic; entry->d_tag != DT_NULL; entry++)
        if ((entry->d_tag == DT_NEEDED || entry->d_tag == DT_SONAME) &&
            (strstr(library->strings + entry->d_un.d_val, "libtensorflow_framework") ||
             strstr(library->strings + entry->d_un.d_val, "_pywrap_tensorflow")))
            return true;
    return false;
}

static bool overwrite(const struct reference *reference) {
    void *page = (void *)page_of(reference->address);
    if (reference->sealed && mprotect(page, 1, PROT_READ | PROT_WRITE)) return false;
    __atomic_store_n((uintptr_t *)reference->address, (uintptr_t)reference->binding->hook,
                     __ATOMIC_RELEASE);
    if (reference->sealed) mprotect(page, 1, PROT_READ);
    return true;
}

/* A library may have been bound to an allocator of its own. An unresolved call leads back into the
 * library that makes it. */
static bool is_unresolved(const struct library *library, const Elf64_Sym *symbol,
                          uintptr_t target) {
    return target >= library->base && target < library->end &&
           target != library->base + symbol->st_value;
}

static void search_range(const struct library *library, const Elf64_Rela *relocation,
                         const Elf64_Rela *end, struct search *search) {
    for (; relocation < end; relocation++) {
        uint32_t type = ELF64_R_TYPE(relocation->r_info);
        if (type != CALL && type != GLOBAL && type != DATA) continue;
        /* Outside TensorFlow, it may be in read-only text. */
        if (search->scope != IN_TENSORFLOW && type == DATA) continue;
        uintptr_t address = library->base + relocation->r_offset;
        const Elf64_Sym *symbol = &library->symbols[ELF64_R_SYM(relocation->r_info)];
        const void *target;
        memcpy(&target, (const void *)address, sizeof target);
        /* Names are slow to read, and only a call can still be unresolved. */
        bool goes_by_name = type == CALL && (search->scope == IN_TENSORFLOW ||
                                             is_unresolved(library, symbol, (uintptr_t)target));
        if (!goes_by_name && !search->filters.addresses[(uintptr_t)target % FILTER_SIZE]) continue;
        const char *name = library->strings + symbol->st_name;
        size_t length = strlen(name);
        if (!search->filters.lengths[length % FILTER_SIZE]) continue;
        for (struct binding *binding = search->bindings; binding < search->bindings + search->count;
             binding++) {
            if (!goes_by_name && target != binding->real) continue;
            if (relocation->r_addend || length != binding->length || strcmp(name, binding->symbol))
                continue;
            binding->found = true;
            bool sealed = page_of(address) >= page_of(library->read_only_start) &&
                          page_of(address) < page_of(library->read_only_end);
            if (search->found < MAX_REFERENCES)
                references[search->found] = (struct reference){address, binding, sealed};
            search->found++;
        }
    }
}

static bool first_visit(struct visited *visited, uintptr_t base) {
    for (size_t i = 0; i < visited->count; i++)
        if (visited->bases[i] == base) return false;
    if (visited->count < MAX_LIBRARIES) visited->bases[visited->count++] = base;
    return true;
}

static unsigned long long changes_in(const struct dl_phdr_info *info) {
    return info->dlpi_adds + info->dlpi_subs;
}

static bool read_library(const struct dl_phdr_info *info, struct library *library) {
    *library = (struct library){.base = info->dlpi_addr};
    for (const Elf64_Phdr *part = info->dlpi_phdr; part < info->dlpi_phdr + info->dlpi_phnum;
         part++) {
        if (part->p_type == PT_LOAD) library->end = library->base + part->p_vaddr + part->p_memsz;
        if (part->p_type == PT_DYNAMIC)
            library->dynamic = (const Elf64_Dyn *)(library->base + part->p_vaddr);
        if (part->p_type == PT_GNU_RELRO) {
            library->read_only_start = library->base + part->p_vaddr;
            library->read_only_end = library->read_only_start + part->p_memsz;
        }
    }
    if (!library->dynamic) return false;
    library->strings = dynamic_address(library, DT_STRTAB);
    library->symbols = dynamic_address(library, DT_SYMTAB);
    return library->strings && library->symbols;
}

static int search_library(struct dl_phdr_info *info, size_t size, void *state) {
    (void)size;
    struct search *search = state;
    if (changes_in(info) != search->changes) return INTERRUPTED;
    struct library library;
    if (!read_library(info, &library)) return 0;
    bool is_python = (uintptr_t)search->python - library.base < library.end - library.base;
    if (search->scope == IN_TENSORFLOW && !is_tensorflow(&library)) return 0;
    if (search->scope == IN_PYTHON && !is_python) return 0;
    if (!first_visit(&searched[search->scope], library.base)) return 0;

    /* The leading relative relocations name no symbol. Skipping them leaves their pages on disk. */
    const Elf64_Rela *data = dynamic_address(&library, DT_RELA);
    if (data)
        search_range(&library, data + dynamic_value(&library, DT_RELACOUNT),
                     data + dynamic_value(&library, DT_RELASZ) / sizeof *data, search);
    const Elf64_Rela *calls = dynamic_address(&library, DT_JMPREL);
    if (calls)
        search_range(&library, calls, calls + dynamic_value(&library, DT_PLTRELSZ) / sizeof *calls,
                     search);
    return 0;
}

/* This runs as a callback of dl_iterate_phdr, because no library can be unloaded during one. */
static int rewrite(struct dl_phdr_info *info, size_t size, void *state) {
    (void)size;
    const struct search *search = state;
    if (changes_in(info) != search->changes) return INTERRUPTED;
    for (size_t i = 0; i < search->count; i++)
        if (!search->bindings[i].found && !search->bindings[i].optional) return REFUSED;
    for (size_t i = 0; i < search->count; i++)
        for (size_t j = 0; j < search->found; j++)
            if (references[j].binding == &search->bindings[i] && !overwrite(&references[j]))
                return REFUSED;
    return ALL_REWRITTEN;
}

static int read_changes(struct dl_phdr_info *info, size_t size, void *changes) {
    (void)size;
    *(unsigned long long *)changes = changes_in(info);
    return 1;
}

enum rebinding rebind(struct binding *bindings, size_t count, enum scope scope) {
    struct search search = {bindings, count, .scope = scope};
    struct visited *visited = &searched[scope];
    dl_iterate_phdr(read_changes, &search.changes);
    if (search.changes == visited->changes) return DONE;
    /* A library is listed before it is relocated. This waits for any dlopen that is under way. */
    dlclose(dlopen(NULL, RTLD_LAZY));
    search.python = scope == IN_PYTHON ? dlsym(RTLD_DEFAULT, "PyEval_SaveThread") : NULL;
    for (size_t i = 0; i < count; i++) {
        bindings[i].length = strlen(bindings[i].symbol);
        search.filters.addresses[(uintptr_t)bindings[i].real % FILTER_SIZE] = true;
        search.filters.lengths[bindings[i].length % FILTER_SIZE] = true;
    }
    size_t known = visited->count;
    int result = dl_iterate_phdr(search_library, &search);
    if (!result)
        result = search.found > MAX_REFERENCES ? REFUSED : dl_iterate_phdr(rewrite, &search);
    if (result == INTERRUPTED)
        visited->count = known;
    else
        visited->changes = search.changes;
    return result == ALL_REWRITTEN ? DONE : (enum rebinding)result;
}

static int complete_name(struct dl_phdr_info *info, size_t size, void *state) {
    (void)size;
    const char **name = state;
    struct library library;
    if (!read_library(info, &library) || !is_tensorflow(&library)) return 0;
    const Elf64_Rela *calls = dynamic_address(&library, DT_JMPREL);
    size_t count = dynamic_value(&library, DT_PLTRELSZ) / sizeof *calls, length = strlen(*name);
    for (size_t i = 0; i < count; i++) {
        const char *whole = library.strings + library.symbols[ELF64_R_SYM(calls[i].r_info)].st_name;
        if (!strncmp(whole, *name, length)) {
            *name = whole;
            return 1;
        }
    }
    return 0;
}

const char *imported_name(const char *start) {
    return dl_iterate_phdr(complete_name, &start) ? start : NULL;
}
