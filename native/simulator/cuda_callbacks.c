/* Callbacks, as a profiler gets them through CUPTI: inside the driver's calls, on the caller's
 * thread, and free to call the driver. Calls made while one runs are not reported. */
#include "cuda_driver.h"
#include <stdatomic.h>

typedef void callback(CUcontext context);

static callback *_Atomic about_contexts, *_Atomic at_boundaries;
static atomic_bool running;

/* `contexts` is called with a context that has just been made, or is about to be destroyed.
 * `boundaries` is called with NULL as each call begins, and as it ends. Either may be NULL. */
EXPORT void vcudaSimSubscribe(callback *contexts, callback *boundaries) {
    about_contexts = contexts;
    at_boundaries = boundaries;
}

void call_back_at_boundary(void) {
    callback *subscriber = at_boundaries;
    if (!subscriber || atomic_exchange(&running, true))
        return;
    subscriber(NULL);
    running = false;
}

void call_back_about(CUcontext context) {
    callback *subscriber = about_contexts;
    if (!subscriber || !context->alive || atomic_exchange(&running, true))
        return;
    driver_leave(NULL);
    subscriber(context);
    driver_enter();
    running = false;
}
