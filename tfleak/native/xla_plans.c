#include "xla_plans.h"

#include <pthread.h>
#include <stdlib.h>

#include "tf_abi.h"

enum { MAX_PLANS = 16, MAX_BUFFERS_DESCRIBED = 3000, HIGHEST_OK_STATUS = 1 };

static char *plans[MAX_PLANS];
static size_t plan_count;
static pthread_mutex_t plans_lock = PTHREAD_MUTEX_INITIALIZER;

/* Autotuning compiles many small programs, which would push out the step's. */
static bool has_large_block(const char *text) {
    const char *line = strstr(text, "preallocated temp allocation:");
    return line && strchr("MGT", line[strcspn(line, "BKMGT")]);
}

static void keep_plan(void *assignment, void *aliases) {
    struct cxx_string text;
    if (tensorflow.describe_with_aliases)
        CALL_RETURNING(tensorflow.describe_with_aliases, &text, assignment, aliases,
                       MAX_BUFFERS_DESCRIBED);
    else
        CALL_RETURNING(tensorflow.describe_assignment, &text, assignment, MAX_BUFFERS_DESCRIBED);
    char *plan = has_large_block(text.text) ? strdup(text.text) : NULL;
    cxx_string_destroy(&text);
    if (!plan) return;
    pthread_mutex_lock(&plans_lock);
    char *oldest = plans[plan_count % MAX_PLANS];
    plans[plan_count++ % MAX_PLANS] = plan;
    pthread_mutex_unlock(&plans_lock);
    free(oldest);
}

void *hook_assign_buffers(struct result result, void *module, void *ordering, void *sizes,
                          void *aliases, EXTRA_ARGUMENTS(void *)) {
    __typeof__(hook_assign_buffers) *assign = tensorflow.assign_buffers;
    struct assigned *made = result_address(result);
    CALL_RETURNING(assign, made, module, ordering, sizes, aliases, EXTRA_ARGUMENTS());
    if (made->status <= HIGHEST_OK_STATUS && !ledger_is_idle())
        keep_plan(made->assignment, aliases);
    return made;
}

void xla_forget_parent(void) { plans_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

int64_t tfleak_xla_plan(int age, char *out, int64_t room) {
    pthread_mutex_lock(&plans_lock);
    bool is_kept = age < MAX_PLANS && (size_t)age < plan_count;
    const char *plan = is_kept ? plans[(plan_count - 1 - (size_t)age) % MAX_PLANS] : "";
    size_t length = strlen(plan);
    if (room > 0) memcpy(out, plan, length < (size_t)room ? length : (size_t)room);
    pthread_mutex_unlock(&plans_lock);
    return (int64_t)length;
}
