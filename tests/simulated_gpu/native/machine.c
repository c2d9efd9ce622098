/* The machine that the environment asks for: how many cards, how large, and what each is called. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "simulator.h"

_Noreturn void give_up(const char *what) {
    fprintf(stderr, "simulated GPU: %s (%m)\n", what);
    abort();
}

const char *setting(const char *name) {
    const char *value = getenv(name);
    if (!value) give_up("its variables are not set; see tests/simulated_gpu/__init__.py");
    return value;
}

long setting_or(const char *name, long otherwise) {
    const char *value = getenv(name);
    return value ? atol(value) : otherwise;
}

int card_count(void) {
    int count = atoi(setting("SIMULATED_GPU_CARDS"));
    if (count > MAX_CARDS) give_up("too many cards");
    return count;
}

size_t card_size(void) { return strtoull(setting("SIMULATED_GPU_MIB"), NULL, 10) * MIB; }

/* GPU-a0a0a0a0-..., GPU-a1a1a1a1-..., so that "GPU-a" is ambiguous and "GPU-a1" is not. */
CUuuid card_uuid(int card) {
    CUuuid uuid;
    memset(uuid.bytes, 0xa0 + card, sizeof uuid.bytes);
    return uuid;
}

void card_uuid_text(int card, char text[UUID_TEXT_SIZE]) {
    CUuuid uuid = card_uuid(card);
    text += sprintf(text, "GPU");
    for (int i = 0; i < 16; i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        text += sprintf(text, starts_group ? "-%02x" : "%02x", (unsigned char)uuid.bytes[i]);
    }
}

void card_bus_id(int card, char *text, size_t room) {
    snprintf(text, room, "0000:%02x:00.0", 0xe0 + card);
}
