//! Catches the panics with which the `tokenizers` and `minijinja` crates answer some damaged input.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, set_hook, take_hook};

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// Returns `None` if `work` panics.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    let was_catching = IS_CATCHING.replace(true);
    let result = catch_unwind(AssertUnwindSafe(work));
    IS_CATCHING.set(was_catching);
    result.ok()
}

/// Keeps the panics that this module catches from being printed.
///
/// The `tokenizers` and `minijinja` crates panic on some damaged files. The caller gets an error either way, but the
/// panic hook prints its message first. This wraps the whole process's hook, so it is for a program's `main` to call,
/// once. The library never calls it.
pub fn silence_caught_panics() {
    let print_panic = take_hook();
    set_hook(Box::new(move |panic| {
        if !IS_CATCHING.get() {
            print_panic(panic);
        }
    }));
}
