//! Downloading a model's files from the Hugging Face Hub, into the cache that Python's `huggingface_hub` uses too.
//!
//! There, a repository has `refs/REVISION` with the hash of a commit, `blobs/ETAG` with contents, and
//! `snapshots/COMMIT/FILE` as links to those. `.no_exist/COMMIT/FILE` records that a commit lacks a file.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::paths::{is_inside, temporary_file_in, write_file};
use crate::error::bail_as;

/// Every model has one of these.
const FILES_THAT_NAME_THE_COMMIT: [&str; 3] = ["config.json", "adapter_config.json", "tokenizer.json"];
const MOST_REDIRECTS: usize = 5;

/// One commit of a model's repository.
#[derive(Debug)]
pub(super) struct Repository {
    /// Its folder in the cache.
    cache: PathBuf,
    commit: String,
    /// None if only the cache is used.
    client: Option<Client>,
}

impl Repository {
    /// Finds the commit of `ORG/NAME` or `ORG/NAME@REVISION`. If the Hub cannot be reached, that is the one in the cache.
    pub(super) fn open(name: &str) -> Result<Self> {
        let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
        let is_name =
            |text: &str| is_inside(text) && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
        ensure!(
            is_name(name) && is_name(revision) && name.matches('/').count() <= 1,
            "a model on the Hub is named hf:ORG/NAME or hf:ORG/NAME@REVISION"
        );
        let cache = cache_folder()?.join(format!("models--{}", name.replace('/', "--")));
        let reference = cache.join("refs").join(revision);
        let known = fs::read_to_string(&reference).map_or_else(|_| revision.to_owned(), |text| text.trim().to_owned());
        let is_cached = is_hash(&known) && cache.join("snapshots").join(&known).is_dir();
        if is_set("HF_HUB_OFFLINE") {
            ensure!(is_cached, "it is not in the cache {}, and HF_HUB_OFFLINE is set", cache.display());
            return Ok(Self { cache, commit: known, client: None });
        }
        let found = Client::new(name).and_then(|client| Ok((client.commit_of(revision)?, client)));
        match found {
            Ok((commit, client)) => {
                if commit != known {
                    write_file(&reference, &commit)?;
                }
                Ok(Self { cache, commit, client: Some(client) })
            }
            Err(_) if is_cached => Ok(Self { cache, commit: known, client: None }),
            Err(error) => Err(error),
        }
    }

    /// The path of a file in the cache, after any download. None if the repository lacks it.
    pub(super) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let [path, absence] =
            ["snapshots", ".no_exist"].map(|kind| self.cache.join(kind).join(&self.commit).join(name));
        let Some(client) = self.client.as_ref().filter(|_| !path.exists() && !absence.exists()) else {
            return Ok(path.exists().then_some(path));
        };
        let Some(head) = client.head(&self.commit, name)? else {
            // This only spares a request, so a cache that cannot be written is no failure.
            _ = write_file(&absence, "");
            return Ok(None);
        };
        let etag = header(&head, "x-linked-etag").or(header(&head, "etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        ensure!(is_hash(etag), "the Hub has sent no hash of {name}");
        let blob = self.cache.join("blobs").join(etag);
        if !blob.exists() {
            client.download(&self.commit, name, &blob).with_context(|| format!("cannot download {name}"))?;
        }
        let relative = Path::new(&"../".repeat(name.matches('/').count() + 2)).join("blobs").join(etag);
        match path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| link(&relative, &blob, &path)) {
            // Another process may have been quicker.
            Err(error) if !path.exists() => Err(error).with_context(|| format!("cannot write {}", path.display())),
            _ => Ok(Some(path)),
        }
    }
}

#[cfg(unix)]
fn link(relative: &Path, _: &Path, path: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(relative, path)
}

#[cfg(not(unix))]
fn link(_: &Path, blob: &Path, path: &Path) -> io::Result<()> {
    fs::hard_link(blob, path)
}

/// Makes the requests for one repository.
#[derive(Debug)]
struct Client {
    agent: Agent,
    endpoint: String,
    name: String,
}

impl Client {
    fn new(name: &str) -> Result<Self> {
        ensure!(can_encrypt(), "this CPU lacks instructions that downloading needs, so give a folder with the model");
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls_graviola::default_provider()));
        let patience =
            variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok()).unwrap_or(30);
        let patience = Some(Duration::from_secs(patience.into()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(patience)
            .timeout_per_read(patience)
            .user_agent(concat!("rillgraph/", env!("CARGO_PKG_VERSION")));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        Ok(Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            name: name.to_owned(),
        })
    }

    fn url(&self, revision: &str, file: &str) -> String {
        format!("{}/{}/resolve/{}/{file}", self.endpoint, self.name, revision.replace('/', "%2F"))
    }

    fn authorized<B>(request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        token().into_iter().fold(request, |request, token| request.header("Authorization", format!("Bearer {token}")))
    }

    fn commit_of(&self, revision: &str) -> Result<String> {
        for file in FILES_THAT_NAME_THE_COMMIT {
            if let Some(head) = self.head(revision, file)? {
                let commit = header(&head, "x-repo-commit").filter(|commit| is_hash(commit));
                return Ok(commit
                    .with_context(|| format!("{} does not answer as the Hub does", self.endpoint))?
                    .to_owned());
            }
        }
        bail_as!(Io, "the Hub has no such model or revision, or it has no config.json")
    }

    /// What the Hub itself says about a file, or None if there is no such file. It redirects to another host for the
    /// contents, and to another path of its own if the repository has been renamed. Only the latter is followed.
    fn head(&self, revision: &str, file: &str) -> Result<Option<Response<Body>>> {
        let mut url = self.url(revision, file);
        for _ in 0..MOST_REDIRECTS {
            let request = Self::authorized(self.agent.head(&url)).config().max_redirects(0).build();
            let response = request.call().with_context(|| format!("cannot reach {}", self.endpoint))?;
            let moved = header(&response, "location").filter(|path| path.starts_with('/') && !path.starts_with("//"));
            match moved {
                Some(path) if header(&response, "x-repo-commit").is_none() || !has_hash(&response) => {
                    let origin = Vec::from_iter(self.endpoint.splitn(4, '/').take(3)).join("/");
                    url = format!("{origin}{path}");
                }
                _ if response.status() == StatusCode::NOT_FOUND => return Ok(None),
                _ => return successful(response).map(Some),
            }
        }
        bail_as!(Io, "the Hub redirects {file} too often")
    }

    /// Writes `blob` only once it is whole.
    fn download(&self, commit: &str, file: &str, blob: &Path) -> Result<()> {
        let response = successful(Self::authorized(self.agent.get(self.url(commit, file))).call()?)?;
        let bar = match response.body().content_length() {
            _ if is_set("HF_HUB_DISABLE_PROGRESS_BARS") => ProgressBar::hidden(),
            Some(length) => ProgressBar::new(length),
            None => ProgressBar::no_length(),
        };
        bar.set_style(ProgressStyle::with_template("{prefix} {bar:30} {bytes}/{total_bytes}  {bytes_per_sec}")?);
        bar.set_prefix(file.to_owned());
        let mut partial = temporary_file_in(blob.parent().unwrap_or(blob))?;
        io::copy(&mut bar.wrap_read(response.into_body().into_reader()), &mut partial)?;
        partial.as_file().sync_all()?;
        partial.persist(blob)?;
        bar.finish_and_clear();
        Ok(())
    }
}

fn successful(response: Response<Body>) -> Result<Response<Body>> {
    match response.status() {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => bail_as!(
            Io,
            "the Hub answers {}: the model does not exist, or is private or gated and needs an HF_TOKEN",
            response.status()
        ),
        status if status.is_success() || status.is_redirection() => Ok(response),
        status => bail_as!(Io, "the Hub answers {status}"),
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn has_hash(response: &Response<Body>) -> bool {
    header(response, "x-linked-etag").is_some()
}

/// Whether text from the Hub is a hash, and so is safe as the name of a file.
fn is_hash(text: &str) -> bool {
    (32..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The provider of TLS panics without these instructions.
fn can_encrypt() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        has!("aes") && has!("pclmulqdq") && has!("bmi1") && has!("adx") && has!("avx2")
    }
    #[cfg(target_arch = "aarch64")]
    {
        use std::arch::is_aarch64_feature_detected as has;
        has!("aes") && has!("pmull") && has!("sha2")
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn home_folder() -> Option<PathBuf> {
    let caches = || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

fn cache_folder() -> Result<PathBuf> {
    let given = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE")).map(PathBuf::from);
    given.or_else(|| Some(home_folder()?.join("hub"))).context("there is no home folder for the cache; set HF_HOME")
}

fn token() -> Option<String> {
    let path = || variable("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(home_folder()?.join("token")));
    let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(path()?).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty() && !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}
