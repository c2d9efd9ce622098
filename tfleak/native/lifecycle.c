/* Resets the whole ledger between two blocks of `tfleak.watch()`, and keeps it consistent across a
 * fork. */
#include "block_table.h"
#include "handlers.h"
#include "iterators.h"
#include "libc_compat.h"
#include "malloc_hooks.h"
#include "mappings.h"
#include "native_stacks.h"
#include "peaks.h"
#include "python_hooks.h"
#include "source_lines.h"
#include "status_file.h"
#include "tf_allocators.h"
#include "thread_context.h"
#include "views.h"
#include "xla_plans.h"

/* Forgets all that the ledger has recorded, and leaves it idle or active. It forgets on waking
 * too, because a hook that was under way may have written since the last reset. */
EXPORT void tfleak_reset(bool idle) {
    ledger_idle = true;
    heap_stop_watching();
    iterators_reset();
    table_clear(&view_records, NULL, NULL);
    blocks_reset();
    peaks_reset();
    mappings_reset();
    pools_reset();
    context_reset_line();
    lines_reset();
    files_reset();
    holders_reset();
    ledger_idle = idle;
}

static void before_fork(void) {
    mappings_lock_for_fork();
    iterators_lock_for_fork();
    table_lock_all(&holder_keys);
    table_lock_all(&view_records);
    table_lock_all(&live_blocks);
    peaks_lock_for_fork();
    thread_is_forking = true;
}

static void unlock_after_fork(bool in_child) {
    thread_is_forking = false;
    peaks_unlock_after_fork();
    table_unlock_all(&live_blocks);
    table_unlock_all(&view_records);
    table_unlock_all(&holder_keys);
    iterators_unlock_after_fork();
    mappings_unlock_after_fork(in_child);
}

static void after_fork(void) { unlock_after_fork(false); }

static void after_fork_in_child(void) {
    tfleak_set_status_file(-1, 0);
    gil_forget_parent();
    pools_forget_parent();
    xla_forget_parent();
    stacks_forget_parent();
    context_forget_parent();
    handlers_forget_parent();
    unlock_after_fork(true);
}

/* Register early, so that every other library's fork handlers run while the tables are unlocked. */
__attribute__((constructor)) static void register_fork_handlers(void) {
    __register_atfork(before_fork, after_fork, after_fork_in_child, NULL);
}
