//! What goes into an [`Engine`](super::Engine), and what comes out.

use crate::error::Error;
use crate::models::Sampling;

/// A prompt, and how to continue it.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Request {
    pub(super) prompt: Vec<u32>,
    pub(super) sampling: Sampling,
    pub(super) max_new_tokens: usize,
    /// `None` is the model's.
    pub(super) stop_tokens: Option<Vec<u32>>,
}

impl Request {
    /// A request to continue the token ids `prompt`.
    pub fn new(prompt: impl Into<Vec<u32>>) -> Self {
        Self { prompt: prompt.into(), sampling: Sampling::greedy(), max_new_tokens: usize::MAX, stop_tokens: None }
    }

    crate::modules::setters! {
        /// How each token is chosen. Default: greedily.
        sampling: Sampling => sampling;
        /// The most tokens to generate. Default: no limit.
        max_new_tokens: usize => max_new_tokens;
    }

    /// The tokens that end the request. Such a token is still reported. Default:
    /// [`Model::stop_tokens`](crate::models::Model::stop_tokens).
    pub fn stop_tokens(self, tokens: &[u32]) -> Self {
        Self { stop_tokens: Some(tokens.to_vec()), ..self }
    }
}

/// What a step did for one request. A request gets its tokens in order, and then it finishes or fails.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The request has a new token.
    #[non_exhaustive]
    Token {
        /// The id from [`Engine::add`](super::Engine::add).
        request: u64,
        /// The token's id.
        token: u32,
    },
    /// The request has had its last token, and has left.
    #[non_exhaustive]
    Finished {
        /// The id from [`Engine::add`](super::Engine::add).
        request: u64,
        /// Why there are no more.
        reason: StopReason,
    },
    /// The request cannot go on, for instance because its logits hold NaN. It has left, and the others continue.
    #[non_exhaustive]
    Failed {
        /// The id from [`Engine::add`](super::Engine::add).
        request: u64,
        /// The cause.
        error: Error,
    },
}

/// Why a request finished. If several hold, it is the first of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StopReason {
    /// Its last token is one of its stop tokens.
    StopToken,
    /// It has [`Request::max_new_tokens`].
    MaxNewTokens,
    /// Its sequence is as long as the model, batch invariance or
    /// [`KvCache::max_tokens`](crate::modules::KvCache::max_tokens) allows.
    Positions,
    /// Its sequence alone fills all the pages that the cache may have.
    CacheLimit,
}

impl Event {
    /// The id of the request that it is about.
    pub fn request(&self) -> u64 {
        let (Self::Token { request, .. } | Self::Finished { request, .. } | Self::Failed { request, .. }) = self;
        *request
    }
}
