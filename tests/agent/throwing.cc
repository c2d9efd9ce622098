// C++ on both sides of a hook, for mishaps.c.
#include <new>

extern "C" void run_out_of_memory() { throw std::bad_alloc(); }

extern "C" bool throws(void (*call)()) {
    try {
        call();
    } catch (const std::bad_alloc &) {
        return true;
    }
    return false;
}
