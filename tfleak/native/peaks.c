#include "peaks.h"

#include "hash_table.h"

enum { BUCKET_BITS = 10, WAYS = 16, MAX_GROUPS = WAYS << BUCKET_BITS };

/* Nothing is copied at a new peak, which only gets a number. A counter saves its level when it
 * first changes after that, and one that has not changed still has it. */
struct counter {
    _Atomic int64_t now, at_peak, peak_number;
};

static struct space {
    _Alignas(64) struct gauge recent;
    _Atomic int64_t peak, peak_number;
    struct counter unlabelled[MAX_HOLDERS];
} spaces[MAX_DEVICES + 1];
static struct counter blocks[MAX_HOLDERS]; /* on the host */

/* A group counts the tensors that have one label. Groups are numbered from 1. One that is
 * neither live nor part of the peak is reused for the next label in its bucket, so shapes that
 * never repeat do not use them up. */
static struct group {
    uint64_t key;
    struct counter counter;
    struct label label;
} groups[MAX_GROUPS + 1];
static uint16_t buckets[1 << BUCKET_BITS][WAYS];
static int last_group;
static pthread_mutex_t groups_lock = PTHREAD_MUTEX_INITIALIZER;
static struct table group_of_address;

static int64_t at_peak(const struct space *space, const struct counter *counter) {
    return counter->peak_number == space->peak_number ? counter->at_peak : counter->now;
}

/* Changes a counter, and notes a new peak. `weight` is what the change counts for in choosing
 * the peak. */
static void update_counter(struct space *space, struct counter *counter, int64_t change,
                           int64_t weight) {
    int64_t number = space->peak_number, seen = counter->peak_number, level = counter->now;
    if (seen < number && atomic_compare_exchange_strong(&counter->peak_number, &seen, number))
        counter->at_peak = level;
    counter->now += change;
    int64_t total = gauge_add(&space->recent, weight), peak = space->peak;
    while (total > peak)
        if (atomic_compare_exchange_weak(&space->peak, &peak, total)) {
            space->peak_number++;
            return;
        }
}

/* Rounding weighs a little less than tensors do. Of two moments at which a pool is equally full,
 * the one with more tensors in it is the more informative. */
void peak_add(int device, int holder, int64_t change) {
    int64_t weight = holder == ROUNDING_HOLDER ? change - change / 64 : change;
    if (change) update_counter(&spaces[device], &spaces[device].unlabelled[holder], change, weight);
}

void peak_add_block(int holder, int64_t change) {
    update_counter(spaces, &blocks[holder], change, change);
}

static uint64_t hash_label(const struct label *label) {
    uint64_t key = 0, word;
    for (size_t at = 0; at < offsetof(struct label, op) + strlen(label->op); at += sizeof word) {
        memcpy(&word, (const char *)label + at, sizeof word);
        key = table_hash((key ^ key >> 32) + word);
    }
    return key;
}

static bool group_is_unused(const struct group *group) {
    return !group->counter.now && !at_peak(&spaces[group->label.device], &group->counter);
}

static int find_or_add_group(uint64_t key, const struct label *label) {
    uint16_t *bucket = buckets[key >> (64 - BUCKET_BITS)];
    for (int way = 0; way < WAYS && bucket[way]; way++)
        if (groups[bucket[way]].key == key) return bucket[way];
    for (int way = 0; way < WAYS; way++) {
        if (!bucket[way]) bucket[way] = (uint16_t)++last_group;
        if (!group_is_unused(&groups[bucket[way]])) continue;
        groups[bucket[way]] = (struct group){.key = key, .label = *label};
        return bucket[way];
    }
    return 0;
}

static void count_group(int number, int sign) {
    struct group *group = &groups[number];
    int64_t change = sign * group->label.size;
    update_counter(&spaces[group->label.device], &group->counter, change, change);
}

bool peak_add_labelled(const void *address, const struct label *label) {
    uint64_t key = hash_label(label),
             *entry = table_lock(&group_of_address, (uintptr_t)address, true);
    if (!entry) return false;
    pthread_mutex_lock(&groups_lock);
    int number = find_or_add_group(key, label);
    if (number) count_group(number, +1);
    pthread_mutex_unlock(&groups_lock);
    *entry = (uint64_t)number;
    table_unlock(&group_of_address, (uintptr_t)address);
    return number;
}

bool peak_take_labelled(const void *address) {
    int number = (int)table_take(&group_of_address, (uintptr_t)address);
    if (!number) return false;
    pthread_mutex_lock(&groups_lock);
    count_group(number, -1);
    pthread_mutex_unlock(&groups_lock);
    return true;
}

/* XLA and a GPU's generated kernels allocate first and make a tensor afterwards, when the peak may
 * have passed. So the whole group learns the shape: it is one op's, and all of one size. */
void hook_tensor_adopt(void *self, int dtype, const void *shape, struct tensor_buffer *buffer) {
    tensorflow.tensor_adopt(self, dtype, shape, buffer);
    int number = buffer ? (int)table_get(&group_of_address, (uintptr_t)buffer->data) : 0;
    if (!number) return;
    pthread_mutex_lock(&groups_lock);
    struct label *label = &groups[number].label;
    if (label->rank == NO_SHAPE) {
        label->shaped_later = true;
        label_shape(label, shape, dtype);
    }
    pthread_mutex_unlock(&groups_lock);
}

static struct label *add_part(struct moment *moment, int64_t bytes) {
    if (bytes <= 0) return NULL;
    moment->bytes += bytes;
    if (moment->count == MAX_PARTS) return NULL;
    moment->parts[moment->count].bytes = bytes;
    return &moment->parts[moment->count++].label;
}

static int64_t bytes_of(const struct space *space, const struct counter *counter, bool is_now) {
    return is_now ? counter->now : at_peak(space, counter);
}

/* Lists what is live now, or else what was live at the peak. */
static void read_moment(int device, bool is_now, struct moment *out) {
    const struct space *space = &spaces[device];
    out->bytes = out->count = 0;
    pthread_mutex_lock(&groups_lock);
    for (int holder = 0; holder < MAX_HOLDERS; holder++) {
        const struct counter *counter = &space->unlabelled[holder];
        struct label *label = add_part(out, bytes_of(space, counter, is_now));
        if (label) *label = (struct label){.holder = holder, .device = device, .rank = NO_SHAPE};
        if (device) continue;
        label = add_part(out, bytes_of(space, &blocks[holder], is_now));
        if (label)
            *label = (struct label){.holder = holder, .purpose = NOT_A_TENSOR, .rank = NO_SHAPE};
    }
    for (const struct group *group = groups + 1; group <= groups + last_group; group++) {
        if (group->label.device != device) continue;
        struct label *label = add_part(out, bytes_of(space, &group->counter, is_now));
        if (label) *label = group->label;
    }
    pthread_mutex_unlock(&groups_lock);
}

void peak_read_now(int device, struct moment *out) { read_moment(device, true, out); }

const struct moment *tfleak_peak(int device) {
    static struct moment moment;
    read_moment(device, false, &moment);
    return &moment;
}

int64_t tfleak_peak_bytes(int device) { return spaces[device].peak; }

void tfleak_lower_peak(int device, int64_t from, int64_t to) {
    atomic_compare_exchange_strong(&spaces[device].peak, &from, to);
}

int64_t tfleak_recent_peak_bytes(int device) {
    int64_t now, peak;
    gauge_read(&spaces[device].recent, &now, &peak);
    return peak;
}

void peaks_reset(void) {
    table_clear(&group_of_address, NULL, NULL);
    pthread_mutex_lock(&groups_lock);
    for (struct space *space = spaces; space <= spaces + MAX_DEVICES; space++)
        if (space->peak || space->recent.now) memset(space, 0, sizeof *space);
    memset(groups, 0, (size_t)(last_group + 1) * sizeof *groups);
    memset(blocks, 0, sizeof blocks);
    memset(buckets, 0, sizeof buckets);
    last_group = 0;
    pthread_mutex_unlock(&groups_lock);
}

void peaks_lock_for_fork(void) {
    table_lock_all(&group_of_address);
    pthread_mutex_lock(&groups_lock);
}

void peaks_unlock_after_fork(void) {
    pthread_mutex_unlock(&groups_lock);
    table_unlock_all(&group_of_address);
}
