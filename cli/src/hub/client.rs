//! The two requests that fetching a file takes.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};

use super::cache::{home, is_plain};
use super::{is_set, variable};

const MOST_RENAMES: usize = 5;
/// A download may take its timeout, and then as long as it would at this rate.
const SLOWEST_BYTES_PER_SECOND: u64 = 50_000;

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

fn timeout(name: &str) -> Duration {
    Duration::from_secs(variable(name).and_then(|seconds| seconds.parse().ok()).unwrap_or(10).min(3600))
}

fn token() -> Option<String> {
    let stored = || {
        let path = variable("HF_TOKEN_PATH").map(Into::into).or_else(|| Some(home().ok()?.join("token")))?;
        std::fs::read_to_string::<std::path::PathBuf>(path).ok()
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
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(20)))
            .user_agent(concat!("ottava/", env!("CARGO_PKG_VERSION")));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        Self { agent: config.build().into(), endpoint: endpoint.trim_end_matches('/').to_owned(), token: token() }
    }

    fn signed<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        self.token.iter().fold(request, |request, token| request.header("Authorization", format!("Bearer {token}")))
    }

    /// `None` if there is no such file.
    pub fn describe(&self, model: &str, revision: &str, file: &str) -> Result<Option<Listing>> {
        let mut url = format!("{}/{model}/resolve/{}/{file}", self.endpoint, revision.replace('/', "%2F"));
        for _ in 0..MOST_RENAMES {
            let request = self.signed(self.agent.head(&url)).config().max_redirects(0);
            let response = request.timeout_global(Some(timeout("HF_HUB_ETAG_TIMEOUT"))).build().call();
            let response = response.with_context(|| format!("cannot reach {}", self.endpoint))?;
            let header = |name: &str| response.headers().get(name)?.to_str().ok();
            match (response.status().as_u16(), header("location")) {
                (404, _) => return Ok(None),
                (status @ (401 | 403), _) => bail!(
                    "the hub refused with status {status}: the model does not exist, or needs a token in HF_TOKEN"
                ),
                (status @ 400.., _) => bail!("the hub failed with status {status}"),
                // A redirect to another host leads to the content, and this answer has described that already.
                (300.., Some(path)) if path.starts_with('/') => {
                    url = format!("{}{path}", self.endpoint.splitn(4, '/').take(3).collect::<Vec<_>>().join("/"));
                    continue;
                }
                _ => {}
            }
            let etag = header("x-linked-etag").or_else(|| header("etag")).unwrap_or_default();
            let (etag, commit) =
                (etag.trim_start_matches("W/").trim_matches('"'), header("x-repo-commit").unwrap_or_default());
            ensure!(
                is_plain(etag) && is_plain(commit),
                "{} gave no usable commit and ETag, so it is no hub",
                self.endpoint
            );
            let size =
                header("x-linked-size").or_else(|| header("content-length").filter(|_| response.status().is_success()));
            return Ok(Some(Listing {
                commit: commit.to_owned(),
                etag: etag.to_owned(),
                size: size.and_then(|size| size.parse().ok()),
                url,
            }));
        }
        bail!("the hub redirected more than {MOST_RENAMES} times")
    }

    pub fn open(&self, listing: &Listing) -> Result<impl Read + use<>> {
        let wait = timeout("HF_HUB_DOWNLOAD_TIMEOUT");
        let transfer =
            wait + Duration::from_secs(listing.size.unwrap_or(1 << 30).min(1 << 40) / SLOWEST_BYTES_PER_SECOND);
        let request = self.signed(self.agent.get(&listing.url)).config();
        let response = request.timeout_recv_response(Some(wait)).timeout_recv_body(Some(transfer)).build().call()?;
        ensure!(response.status().is_success(), "the hub failed with status {}", response.status());
        Ok(response.into_body().into_reader())
    }
}
