/* What the parts of the simulated GPU share. A card is numbered as NVML does. An ordinal is CUDA's
 * number for a card that CUDA_VISIBLE_DEVICES lets this process see. */
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* NVIDIA's headers fix the signatures, and most arguments mean nothing without hardware. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

#define MIB ((size_t)1 << 20)
#define CARD_NAME "Simulated GPU"
enum { MAX_CARDS = 8, MAX_PROCESSES = 64, UUID_TEXT_SIZE = 41 };

static inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

/* machine.c */
const char *setting(const char *name);
long setting_or(const char *name, long otherwise);
int card_count(void);
size_t card_size(void);
CUuuid card_uuid(int card);
void card_uuid_text(int card, char text[UUID_TEXT_SIZE]);
void card_bus_id(int card, char *text, size_t room);
_Noreturn void give_up(const char *what);

/* accounts.c */
struct account {
    pid_t pid;
    size_t bytes;
};
int list_accounts(int card, struct account found[MAX_PROCESSES]);
size_t bytes_in_use(int card);
bool charge(int card, size_t bytes);
void refund(int card, size_t bytes);

/* visibility.c */
int visible_count(void);
int card_of(int ordinal);

/* contexts.c */
CUcontext context_of(int ordinal);
int current_ordinal(void);

/* handles.c */
void *new_handle(void);
int ordinal_of_handle(const void *handle);

/* addresses.c */
struct range {
    CUdeviceptr start;
    size_t size;
    int ordinal;
    void *backing; /* what is mapped there, for its owner to interpret */
};
CUdeviceptr reserve_range(size_t size, size_t alignment, int ordinal);
bool find_range(CUdeviceptr inside, struct range *found);
void back_range(CUdeviceptr inside, int ordinal, void *backing);
bool release_range(CUdeviceptr start, struct range *released);
bool is_on_device(const void *address);
off_t device_offset(const void *address);

/* contents.c */
void copy(void *to, const void *from, size_t size);
void fill(void *to, uint32_t pattern, size_t size);
void discard(CUdeviceptr start, size_t size);

/* devices.c */
int device_attribute(CUdevice_attribute which);
