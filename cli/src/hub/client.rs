//! The two requests that fetching a file takes.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};

use super::cache::{home, is_plain};
use super::url::{join, share_origin};
use super::variables::{is_set, path_in, variable};

const MOST_REDIRECTS: usize = 10;

pub struct Client {
    agent: ureq::Agent,
    endpoint: String,
    token: Option<String>,
}

/// What the hub says of a file.
pub struct Listing {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
    url: String,
}

/// Why a download ended early.
pub enum Fault {
    Passing(Error),
    Lasting(Error),
}

type Answer = Response<ureq::Body>;

fn header<'a>(answer: &'a Answer, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
}

fn timeout(name: &str) -> Duration {
    Duration::from_secs(variable(name).and_then(|seconds| seconds.parse().ok()).unwrap_or(10).min(3600))
}

fn token() -> Option<String> {
    let stored = || {
        let path = path_in("HF_TOKEN_PATH").or_else(|| Some(home().ok()?.join("token")))?;
        std::fs::read_to_string(path).ok()
    };
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(stored)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty() && !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

impl Client {
    pub fn new() -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(Duration::from_secs(20)))
            .user_agent(concat!("ottava/", env!("CARGO_PKG_VERSION")));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        Self { agent: config.build().into(), endpoint: endpoint.trim_end_matches('/').to_owned(), token: token() }
    }

    /// Sends `request` to `url` and on along redirects, until `ends_here` takes one. It gives the last URL too.
    ///
    /// ureq could follow them, but would show the token to any port of the hub's host.
    fn follow(
        &self,
        mut url: String,
        request: impl Fn(&str) -> ureq::RequestBuilder<ureq::typestate::WithoutBody>,
        ends_here: impl Fn(&Answer, &str) -> bool,
    ) -> Result<(Answer, String)> {
        for _ in 0..=MOST_REDIRECTS {
            let token = self.token.iter().filter(|_| share_origin(&self.endpoint, &url));
            let request =
                token.fold(request(&url), |request, token| request.header("Authorization", format!("Bearer {token}")));
            // What follows the host may be a signature.
            let answer = request.call().with_context(|| format!("cannot reach {}", join(&url, "/")))?;
            let location = header(&answer, "location").filter(|_| answer.status().is_redirection());
            match location.map(|location| join(&url, location)) {
                Some(next) if !ends_here(&answer, &next) => url = next,
                _ => return Ok((answer, url)),
            }
        }
        bail!("the hub redirected more than {MOST_REDIRECTS} times")
    }

    /// `None` if there is no such file.
    pub fn describe(&self, model: &str, revision: &str, file: &str) -> Result<Option<Listing>> {
        let url = format!("{}/{model}/resolve/{}/{file}", self.endpoint, revision.replace('/', "%2F"));
        let head =
            |url: &str| self.agent.head(url).config().timeout_global(Some(timeout("HF_HUB_ETAG_TIMEOUT"))).build();
        // A store has the content, but only the redirect to it has the description.
        let leads_to_store = |answer: &Answer, next: &str| {
            header(answer, "x-linked-size").is_some()
                || (header(answer, "x-repo-commit").is_some() && !share_origin(&self.endpoint, next))
        };
        let (answer, url) = self.follow(url, head, leads_to_store)?;
        match answer.status().as_u16() {
            404 => return Ok(None),
            status @ (401 | 403) => {
                bail!("the hub refused with status {status}: the model does not exist, or needs a token in HF_TOKEN")
            }
            status @ 400.. => bail!("the hub failed with status {status}"),
            _ => {}
        }
        let header = |name| header(&answer, name);
        let etag = header("x-linked-etag").or_else(|| header("etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        let commit = header("x-repo-commit").unwrap_or_default();
        ensure!(
            is_plain(etag) && is_plain(commit),
            "{} gave no usable commit and ETag, so it is no hub",
            self.endpoint
        );
        let size =
            header("x-linked-size").or_else(|| header("content-length").filter(|_| answer.status().is_success()));
        let size = size.and_then(|size| size.parse().ok());
        Ok(Some(Listing { commit: commit.to_owned(), etag: etag.to_owned(), size, url }))
    }

    /// The file's bytes and the place of their first, which is `start` unless the server sends only whole files.
    pub fn open(&self, listing: &Listing, start: u64) -> Result<(u64, impl Read + use<>), Fault> {
        let wait = Some(timeout("HF_HUB_DOWNLOAD_TIMEOUT"));
        let get = |url: &str| {
            let request = self.agent.get(url).config().timeout_recv_response(wait).timeout_per_read(wait).build();
            if start == 0 { request } else { request.header("Range", format!("bytes={start}-")) }
        };
        let (answer, _) = self.follow(listing.url.clone(), get, |_, _| false).map_err(Fault::Passing)?;
        let failed = anyhow!("the hub failed with status {}", answer.status());
        let range = header(&answer, "content-range").unwrap_or_default();
        let first = match answer.status().as_u16() {
            200 => 0,
            206 if range.starts_with(&format!("bytes {start}-")) => start,
            206 => return Err(Fault::Lasting(anyhow!("the hub sent {range:?}, not the bytes from {start} on"))),
            408 | 429 | 500.. => return Err(Fault::Passing(failed)),
            _ => return Err(Fault::Lasting(failed)),
        };
        Ok((first, answer.into_body().into_reader()))
    }
}
