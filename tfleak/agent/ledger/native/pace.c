#include "pace.h"

enum { WINDOW = 8 << 20, MOST_SURVIVING = WINDOW / 100, ROOM = 16, MOST_COARSE = 64 };

_Atomic int pace_room;
static _Atomic int coarse_alive;
static _Atomic int64_t allocated, surviving; /* in this window */

void pace_count(int64_t change, bool coarse) {
    if (coarse) {
        coarse_alive += change > 0 ? 1 : -1;
        pace_room -= change > 0 ? 1 : -1;
        return;
    }
    surviving += change;
    if (change < 0 || (allocated += change) < WINDOW) return;
    allocated = 0;
    if (atomic_exchange(&surviving, 0) > MOST_SURVIVING) return;
    int left = MOST_COARSE - coarse_alive;
    if (pace_room <= 0) pace_room = left < ROOM ? left : ROOM;
}

void pace_forget(void) { allocated = surviving = pace_room = coarse_alive = 0; }
