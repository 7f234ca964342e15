//! Where a redirect leads.

use ureq::http::Uri;

/// Whether both have the same scheme, host and port.
pub fn share_origin(first: &str, second: &str) -> bool {
    let origin = |url: &str| {
        let url: Uri = url.parse().ok()?;
        let scheme = url.scheme_str()?.to_ascii_lowercase();
        let port = url.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 });
        Some((scheme, url.host()?.to_ascii_lowercase(), port))
    };
    origin(first).is_some_and(|first| Some(first) == origin(second))
}

/// What `location` names in an answer from `base`.
pub fn join(base: &str, location: &str) -> String {
    let (scheme, rest) = base.split('?').next().and_then(|base| base.split_once("://")).unwrap_or_default();
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    match location.split('/').next() {
        Some(first) if first.ends_with(':') => location.to_owned(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ => format!("{scheme}://{host}/{}{location}", path.trim_end_matches(|each| each != '/')),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_joined_and_keeps_the_origin_or_not() {
        let base = "https://hub.test/a/b?c=d/e";
        for (location, url, is_same) in [
            ("/x?y=https://z", "https://hub.test/x?y=https://z", true),
            ("x", "https://hub.test/a/x", true),
            ("https://HUB.test:443/x", "https://HUB.test:443/x", true),
            ("//files.test/x", "https://files.test/x", false),
            ("http://hub.test/x", "http://hub.test/x", false),
            ("https://hub.test:8443/x", "https://hub.test:8443/x", false),
            ("https://hub.test@files.test/x", "https://hub.test@files.test/x", false),
        ] {
            assert_eq!((join(base, location).as_str(), share_origin(base, url)), (url, is_same));
        }
    }
}
