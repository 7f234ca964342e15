//! Decides whether a request that failed is made again, and after how long.

use std::thread;
use std::time::Duration;

use anyhow::{Error, Result};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;

use crate::output::log;

const MAX_RETRIES: u32 = 5;
/// The first pause. Each later one is twice as long.
const INITIAL_PAUSE: Duration = Duration::from_millis(200);
/// The limit on the sum of one request's pauses, whatever the server asks for.
const MAX_TOTAL_PAUSE: Duration = Duration::from_secs(60);
/// A pause grows by a random fraction up to this, so that the processes of one job do not all come back at once.
const MAX_JITTER: f64 = 0.25;

pub enum Failure {
    /// Trying again may help.
    Transient {
        cause: Error,
        /// How long the server asked to be left alone.
        retry_after: Option<Duration>,
    },
    Permanent(Error),
}

impl Failure {
    pub fn transient(cause: Error) -> Self {
        Self::Transient { cause, retry_after: None }
    }
}

/// Reads the header `Retry-After`, which holds seconds or a date.
pub fn parse_retry_after(text: &str, now: Timestamp) -> Option<Duration> {
    if let Ok(seconds) = text.parse() {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    let date = DateTimeParser::new().parse_timestamp(text).ok()?;
    date.duration_since(now).try_into().ok()
}

/// Exponential back-off for one request.
#[derive(Default)]
pub struct Backoff {
    retries: u32,
    total_pause: Duration,
}

impl Backoff {
    /// Sleeps until the request may be made again, or returns the cause of `failure` if it may not.
    pub fn wait_or_give_up(&mut self, failure: Failure) -> Result<()> {
        let (cause, retry_after) = match failure {
            Failure::Transient { cause, retry_after } => (cause, retry_after),
            Failure::Permanent(cause) => return Err(cause),
        };
        let Some(pause) = self.next_pause(retry_after) else {
            let advice = retry_after.map(|time| format!(", though the hub asks for {} s more", time.as_secs()));
            return Err(cause.context(format!(
                "gave up after {} tries{}",
                self.retries + 1,
                advice.unwrap_or_default()
            )));
        };
        log(format_args!("Trying again in {:.1} s: {cause:#}", pause.as_secs_f64()));
        thread::sleep(pause);
        Ok(())
    }

    fn next_pause(&mut self, retry_after: Option<Duration>) -> Option<Duration> {
        let remaining = MAX_TOTAL_PAUSE - self.total_pause;
        if self.retries == MAX_RETRIES || remaining.is_zero() {
            return None;
        }
        let own_pause = (INITIAL_PAUSE * (1 << self.retries)).mul_f64(1.0 + MAX_JITTER * fastrand::f64());
        let pause = own_pause.max(retry_after.unwrap_or_default()).min(remaining);
        self.retries += 1;
        self.total_pause += pause;
        Some(pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pauses(retry_after: &str) -> Vec<f64> {
        let retry_after = parse_retry_after(retry_after, "2015-10-21T07:28:00Z".parse().unwrap());
        let mut backoff = Backoff::default();
        std::iter::from_fn(|| backoff.next_pause(retry_after)).map(|pause| pause.as_secs_f64()).collect()
    }

    #[test]
    fn pauses_double_unless_the_server_asks_for_more_and_their_sum_is_bounded() {
        assert_eq!(pauses("25"), [25.0, 25.0, 10.0]);
        assert_eq!(pauses("Wed, 21 Oct 2015 07:28:40 GMT"), [40.0, 20.0]);
        assert_eq!(pauses("86400"), [60.0]);
        for useless in ["0", "-3", "soon", "NaN", "1e99", "Wed, 21 Oct 2015 07:00:00 GMT"] {
            let pauses = pauses(useless);
            assert_eq!(pauses.len(), 5);
            for (pause, least) in pauses.iter().zip([0.2, 0.4, 0.8, 1.6, 3.2]) {
                assert!((least..=1.25 * least).contains(pause), "{useless}: {pauses:?}");
            }
        }
    }
}
