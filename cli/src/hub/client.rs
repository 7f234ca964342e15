//! The two HTTP requests that fetch a file from the hub: a HEAD for its metadata, and a GET for its content.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use ureq::tls::{RootCerts, TlsConfig};
use url::Url;

use super::cache::{hf_home, is_safe_segment};
use super::env;
use super::retry::{Backoff, Failure, parse_retry_after};

const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const DEFAULT_TIMEOUT_SECONDS: u64 = 10;
const MAX_TIMEOUT_SECONDS: u64 = 3600;

type Request = ureq::RequestBuilder<ureq::typestate::WithoutBody>;
type Response = ureq::http::Response<ureq::Body>;

pub struct Client {
    agent: ureq::Agent,
    /// The hub's base URL, without a final slash.
    endpoint: String,
    token: Option<String>,
}

/// What the hub says about a file.
pub struct FileMetadata {
    pub commit: String,
    pub etag: String,
    /// In bytes, if the hub gave it.
    pub size: Option<u64>,
    /// Where the GET request starts.
    url: Url,
}

/// The content of a file, from some offset on.
pub struct Content<R> {
    /// The offset in the file of the first byte that `reader` gives.
    pub offset: u64,
    pub reader: R,
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The failure that a response's status stands for.
fn status_failure(response: &Response) -> Failure {
    let cause = anyhow!("the hub failed with status {}", response.status());
    match response.status().as_u16() {
        408 | 429 | 500.. => {
            let retry_after =
                header(response, "retry-after").and_then(|text| parse_retry_after(text, Timestamp::now()));
            Failure::Transient { cause, retry_after }
        }
        _ => Failure::Permanent(cause),
    }
}

fn timeout_from_env(variable: &str) -> Duration {
    let seconds = env::text(variable).and_then(|text| text.parse().ok()).unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    Duration::from_secs(seconds.min(MAX_TIMEOUT_SECONDS))
}

/// The user's access token, from a variable or from the file that logging in writes.
fn find_token() -> Option<String> {
    if env::is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let read_token_file = || {
        let path = env::path("HF_TOKEN_PATH").or_else(|| Some(hf_home().ok()?.join("token")))?;
        std::fs::read_to_string(path).ok()
    };
    let token = env::text("HF_TOKEN").or_else(|| env::text("HUGGING_FACE_HUB_TOKEN")).or_else(read_token_file)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// Whether `url` has the scheme, host and port of `endpoint`.
fn has_origin_of(url: &Url, endpoint: &str) -> bool {
    Url::parse(endpoint).is_ok_and(|endpoint| endpoint.origin() == url.origin())
}

impl Client {
    pub fn new() -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .user_agent(concat!("ottava/", env!("CARGO_PKG_VERSION")));
        let endpoint = env::text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        Self { agent: config.build().into(), endpoint: endpoint.trim_end_matches('/').to_owned(), token: find_token() }
    }

    /// Sends a request and follows redirects, until `should_stop` holds for a redirect and its target. Returns the
    /// last response and the URL that gave it.
    ///
    /// ureq could follow redirects itself, but it would send the token to any port of the hub's host.
    fn send(
        &self,
        mut url: Url,
        build_request: impl Fn(&str) -> Request,
        should_stop: impl Fn(&Response, &Url) -> bool,
    ) -> Result<(Response, Url)> {
        for _ in 0..=MAX_REDIRECTS {
            let mut request = build_request(url.as_str());
            if let Some(token) = &self.token
                && has_origin_of(&url, &self.endpoint)
            {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            // The message names only the origin, since the rest of the URL may hold a signature.
            let response =
                request.call().with_context(|| format!("cannot reach {}/", url.origin().ascii_serialization()))?;

            let target = match header(&response, "location") {
                Some(location) if response.status().is_redirection() => {
                    url.join(location).context("the hub redirected to an invalid URL")?
                }
                _ => return Ok((response, url)),
            };
            if should_stop(&response, &target) {
                return Ok((response, url));
            }
            url = target;
        }
        bail!("the hub redirected more than {MAX_REDIRECTS} times")
    }

    /// Returns `None` if the model has no such file.
    pub fn file_metadata(&self, model: &str, revision: &str, file: &str) -> Result<Option<FileMetadata>> {
        let endpoint = &self.endpoint;
        let url = format!("{endpoint}/{model}/resolve/{}/{file}", revision.replace('/', "%2F"));
        let url = Url::parse(&url).with_context(|| format!("cannot reach {endpoint}"))?;
        let timeout = timeout_from_env("HF_HUB_ETAG_TIMEOUT");
        let head = |url: &str| self.agent.head(url).config().timeout_global(Some(timeout)).build();
        // Large files are on a storage server. The metadata is in the hub's redirect to it, and not in its response.
        let redirects_to_storage = |response: &Response, target: &Url| {
            header(response, "x-linked-size").is_some()
                || (header(response, "x-repo-commit").is_some() && !has_origin_of(target, endpoint))
        };
        let mut backoff = Backoff::default();
        let (response, url) = loop {
            // A hub that cannot be reached is not tried again, so that a machine without a network gets to its cache.
            let (response, url) = self.send(url.clone(), head, redirects_to_storage)?;
            match response.status().as_u16() {
                ..=399 => break (response, url),
                404 => return Ok(None),
                status @ (401 | 403) => bail!(
                    "the hub refused with status {status}: the model does not exist, or needs a token in HF_TOKEN"
                ),
                _ => backoff.wait_or_give_up(status_failure(&response))?,
            }
        };

        let etag = header(&response, "x-linked-etag").or_else(|| header(&response, "etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        let commit = header(&response, "x-repo-commit").unwrap_or_default();
        ensure!(
            is_safe_segment(etag) && is_safe_segment(commit),
            "{endpoint} gave no usable commit and ETag, so it is no hub"
        );
        // The content length of a redirect is not that of the file.
        let content_length = if response.status().is_success() { header(&response, "content-length") } else { None };
        let size = header(&response, "x-linked-size").or(content_length).and_then(|size| size.parse().ok());
        Ok(Some(FileMetadata { commit: commit.to_owned(), etag: etag.to_owned(), size, url }))
    }

    /// Asks for a file's bytes from `start` on. A server that does not support ranges sends them from offset 0.
    pub fn open(&self, file: &FileMetadata, start: u64) -> Result<Content<impl Read + use<>>, Failure> {
        let timeout = Some(timeout_from_env("HF_HUB_DOWNLOAD_TIMEOUT"));
        let get = |url: &str| {
            let request = self.agent.get(url).config().timeout_recv_response(timeout).timeout_per_read(timeout).build();
            if start == 0 { request } else { request.header("Range", format!("bytes={start}-")) }
        };
        let never_stop = |_: &Response, _: &Url| false;
        let (response, _) = self.send(file.url.clone(), get, never_stop).map_err(Failure::transient)?;

        let range = header(&response, "content-range").unwrap_or_default();
        let offset = match response.status().as_u16() {
            200 => 0,
            206 if range.starts_with(&format!("bytes {start}-")) => start,
            206 => {
                let cause = anyhow!("the hub sent {range:?}, not the bytes from {start} on");
                return Err(Failure::Permanent(cause));
            }
            _ => return Err(status_failure(&response)),
        };
        Ok(Content { offset, reader: response.into_body().into_reader() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_joined_and_keeps_the_origin_or_not() {
        let base = "https://hub.test/a/b?c=d/e";
        for (location, expected, has_same_origin) in [
            ("/x?y=https://z", "https://hub.test/x?y=https://z", true),
            ("x", "https://hub.test/a/x", true),
            ("https://HUB.test:443/x", "https://hub.test/x", true),
            ("//files.test/x", "https://files.test/x", false),
            ("http://hub.test/x", "http://hub.test/x", false),
            ("https://hub.test:8443/x", "https://hub.test:8443/x", false),
            ("https://hub.test@files.test/x", "https://hub.test@files.test/x", false),
            ("//xn--bcher-kva.test/x?y=a%2Fb|[c]~", "https://xn--bcher-kva.test/x?y=a%2Fb|[c]~", false),
        ] {
            let target = Url::parse(base).unwrap().join(location).unwrap();
            assert_eq!(target.as_str(), expected);
            assert_eq!(has_origin_of(&target, base), has_same_origin, "{location}");
        }
    }
}
