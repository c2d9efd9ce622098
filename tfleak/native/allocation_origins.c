#include "allocation_origins.h"

#include "python_frames.h"
#include "source_lines.h"

enum { MAX_ORIGINS = 24 };

static struct origin origins[MAX_ORIGINS];
/* An origin is only a detail, so a thread that finds this set goes without, and never waits. */
static atomic_flag is_busy = ATOMIC_FLAG_INIT;

static bool is_same_part(const struct label *one, const struct label *other) {
    if (one->holder != other->holder || one->device != other->device) return false;
    if (one->purpose == NOT_A_TENSOR || other->purpose == NOT_A_TENSOR)
        return one->purpose == other->purpose;
    return one->size == other->size && !strcmp(one->op, other->op);
}

/* Returns the origin of the same part or, if there is none, that of the smallest allocation. */
static struct origin *find_slot(const struct label *label) {
    struct origin *smallest = origins;
    for (struct origin *origin = origins; origin < origins + MAX_ORIGINS; origin++) {
        if (origin->label.size && is_same_part(&origin->label, label)) return origin;
        if (origin->label.size < smallest->label.size) smallest = origin;
    }
    return smallest;
}

/* Text that is too long loses its start, because a path's end says the most. */
static void copy_text(struct text text, uint32_t *out, size_t room) {
    for (size_t at = text.length < room ? 0 : text.length - room + 1; at < text.length; at++) {
        *out = 0;
        memcpy(out++, (const char *)text.data + at * text.width, text.width);
    }
    *out = 0;
}

void origin_copy_frames(const void *frame, struct origin *origin) {
    origin->depth = 0;
    for (; frame && origin->depth < ORIGIN_DEPTH; frame = python_caller(frame)) {
        const void *code = python_code(frame);
        if (!code) continue;
        if (frame_is_users(frame)) return;
        struct origin_frame *copy = &origin->frames[origin->depth++];
        copy->line = python_line(code, python_position(frame, code));
        copy_text(python_filename(code), copy->file, ORIGIN_FILE_SIZE);
        copy_text(python_function_name(code), copy->function, ORIGIN_FUNCTION_SIZE);
    }
}

void origin_note(const struct label *label) {
    const void *frame = python_frame();
    if (!frame || atomic_flag_test_and_set(&is_busy)) return;
    struct origin *origin = find_slot(label);
    if (label->size >= origin->label.size) {
        origin->label = *label;
        origin_copy_frames(frame, origin);
    }
    atomic_flag_clear(&is_busy);
}

const struct origin *tfleak_origin_of(const struct label *label) {
    static struct origin copy;
    if (atomic_flag_test_and_set(&is_busy)) return NULL;
    const struct origin *origin = find_slot(label);
    bool is_found = origin->label.size && is_same_part(&origin->label, label);
    if (is_found) copy = *origin;
    atomic_flag_clear(&is_busy);
    return is_found ? &copy : NULL;
}

void origins_reset(void) {
    for (int i = 0; i < MAX_ORIGINS; i++)
        if (origins[i].label.size) origins[i].label.size = 0;
}
