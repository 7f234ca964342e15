//! Loops over a warp's lanes on the host's vector instructions.

/// Runs `body` compiled for the widest instruction set that the host has.
///
/// Only what is inlined into `body` is compiled that way, so mark it `#[inline(always)]`. Arithmetic in it must be of
/// the wrapping kind: the tests' profile checks for overflow, and a check keeps a loop scalar.
#[inline(always)]
pub fn vectorized<T>(body: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(body)
}
