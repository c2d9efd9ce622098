#include "rebind.h"

#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct request {
    struct binding *bindings;
    size_t count;
    bool write, failed;
};

struct library {
    uintptr_t base, read_only_start, read_only_end;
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
            strstr(library->strings + entry->d_un.d_val, "libtensorflow_framework"))
            return true;
    return false;
}

static bool overwrite(const struct library *library, uintptr_t place, void (*hook)(void)) {
    size_t page_size = (size_t)sysconf(_SC_PAGESIZE);
    uintptr_t page = place & ~(page_size - 1);
    bool sealed = page >= (library->read_only_start & ~(page_size - 1)) &&
                  page + page_size <= library->read_only_end;
    if (__atomic_load_n((uintptr_t *)place, __ATOMIC_RELAXED) == (uintptr_t)hook) return true;
    if (sealed && mprotect((void *)page, page_size, PROT_READ | PROT_WRITE)) return false;
    __atomic_store_n((uintptr_t *)place, (uintptr_t)hook, __ATOMIC_RELEASE);
    if (sealed) mprotect((void *)page, page_size, PROT_READ);
    return true;
}

static void rebind_range(const struct library *library, const Elf64_Rela *relocation,
                         const Elf64_Rela *end, struct request *request) {
    for (; relocation < end; relocation++) {
        uint32_t type = ELF64_R_TYPE(relocation->r_info);
        if (type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT && type != R_X86_64_64) continue;
        uintptr_t place = library->base + relocation->r_offset;
        const Elf64_Sym *symbol = &library->symbols[ELF64_R_SYM(relocation->r_info)];
        const void *target;
        memcpy(&target, (const void *)place, sizeof target);
        for (size_t i = 0; i < request->count; i++) {
            struct binding *binding = &request->bindings[i];
            /* Names are slow to read, and only a call can still be unresolved. */
            if (type != R_X86_64_JUMP_SLOT && target != binding->real) continue;
            const char *name = library->strings + symbol->st_name;
            if (relocation->r_addend || strcmp(name, binding->symbol)) continue;
            binding->uses++;
            if (request->write && !overwrite(library, place, binding->hook)) request->failed = true;
        }
    }
}

static int rebind_library(struct dl_phdr_info *info, size_t size, void *request) {
    (void)size;
    struct library library = {.base = info->dlpi_addr};
    for (const Elf64_Phdr *part = info->dlpi_phdr; part < info->dlpi_phdr + info->dlpi_phnum; part++) {
        if (part->p_type == PT_DYNAMIC)
            library.dynamic = (const Elf64_Dyn *)(library.base + part->p_vaddr);
        if (part->p_type == PT_GNU_RELRO) {
            library.read_only_start = library.base + part->p_vaddr;
            library.read_only_end = library.read_only_start + part->p_memsz;
        }
    }
    if (!library.dynamic) return 0;
    library.strings = dynamic_address(&library, DT_STRTAB);
    library.symbols = dynamic_address(&library, DT_SYMTAB);
    if (!library.strings || !library.symbols || !is_tensorflow(&library)) return 0;

    /* The leading relative relocations name no symbol. Skipping them leaves their pages on disk. */
    const Elf64_Rela *data = dynamic_address(&library, DT_RELA);
    if (data)
        rebind_range(&library, data + dynamic_value(&library, DT_RELACOUNT),
                     data + dynamic_value(&library, DT_RELASZ) / sizeof *data, request);
    const Elf64_Rela *calls = dynamic_address(&library, DT_JMPREL);
    if (calls)
        rebind_range(&library, calls, calls + dynamic_value(&library, DT_PLTRELSZ) / sizeof *calls,
                     request);
    return 0;
}

bool rebind(struct binding *bindings, size_t count, bool write) {
    struct request request = {.bindings = bindings, .count = count, .write = write};
    dl_iterate_phdr(rebind_library, &request);
    return !request.failed;
}

static int read_load_count(struct dl_phdr_info *info, size_t size, void *count) {
    (void)size;
    *(unsigned long long *)count = info->dlpi_adds;
    return 1;
}

unsigned long long libraries_loaded(void) {
    unsigned long long count = 0;
    dl_iterate_phdr(read_load_count, &count);
    return count;
}
