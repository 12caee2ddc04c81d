//! A skill's folder as an OCI artifact: a manifest with one layer, which is a [`bundle`]. A registry is as
//! hostile as a skill, so everything that it sends is bounded and checked against its digest.

mod registry;

use std::fs::{self, File};
use std::future::poll_fn;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::task::Poll;

use futures_util::{StreamExt, stream};
use hyper::body::Bytes;
use hyper::header::HeaderValue;
use nix::sys::resource::{UsageWho, getrusage};
use oci_client::RegistryOperation;
use oci_client::manifest::{OCI_IMAGE_MEDIA_TYPE, OciImageManifest};
use serde_json::json;

use crate::base::digest::{Hasher, sha256};
use crate::base::{progress, text};
use crate::bundle::{self, MAX_ARCHIVE_BYTES, SigningKey};
use crate::manifest::folder::{Folder, find_manifests};
use crate::result::{Code, Failure};
pub use registry::Registry;

const ARTIFACT_TYPE: &str = "application/vnd.sandbox.skill.v1";
const CONFIG_TYPE: &str = "application/vnd.sandbox.skill.config.v1+json";
const LAYER_TYPE: &str = "application/vnd.sandbox.skill.layer.v1.tar+gzip";
/// How much this process's peak memory may grow during a transfer.
const MAX_GROWTH_KIB: std::ffi::c_long = 32 << 10;

type Error = Box<dyn std::error::Error + Send + Sync>;

impl Registry {
    /// Pushes `folder`, without the canonical paths in `skip`. Returns a reference that is pinned to the artifact's
    /// digest.
    pub async fn push(
        &self,
        folder: &Folder,
        skip: &[PathBuf],
        key: Option<&SigningKey>,
    ) -> Result<String, Failure> {
        let mut layer = Vec::new();
        bundle::pack(folder, skip, key, &mut layer)?;
        with_memory_limit(self.upload(layer.into()))
            .await
            .map_err(|error| self.failed("push", &*error))
    }

    async fn upload(&self, layer: Bytes) -> Result<String, Error> {
        let client = &self.client;
        let config = Bytes::from_static(b"{}");
        client
            .auth(&self.reference, &self.auth, RegistryOperation::Push)
            .await?;
        // This also finds out whether the credentials are good, before the large part is sent.
        client
            .push_blob(&self.reference, config.clone(), &digest(&config))
            .await?;
        let bar = progress::bytes(self.reference.repository(), Some(layer.len() as u64));
        let size = layer.len();
        let chunks = Vec::from_iter(layer.chunks(1 << 16).map(|chunk| layer.slice_ref(chunk)));
        let chunks = stream::iter(chunks)
            .inspect(move |chunk| bar.inc(chunk.len() as u64))
            .map(Ok);
        client
            .push_blob_stream(&self.reference, chunks, &digest(&layer), Some(size as u64))
            .await?;

        let describe = |kind, content: &Bytes| json!({"mediaType": kind, "digest": digest(content), "size": content.len()});
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": OCI_IMAGE_MEDIA_TYPE,
            "artifactType": ARTIFACT_TYPE,
            "config": describe(CONFIG_TYPE, &config),
            "layers": [describe(LAYER_TYPE, &layer)],
        });
        let manifest = Bytes::from(manifest.to_string());
        client
            .push_manifest_raw(
                &self.reference,
                manifest.clone(),
                HeaderValue::from_static(OCI_IMAGE_MEDIA_TYPE),
            )
            .await?;
        Ok(self.pinned(&digest(&manifest)))
    }

    /// Pulls the artifact into the folder `to`, whole or not at all, and only if it passes `check`. Returns a reference
    /// that is pinned to its digest.
    pub async fn pull(
        &self,
        to: &Path,
        check: impl FnOnce(&Folder) -> Result<(), Failure>,
    ) -> Result<String, Failure> {
        let unusable = |error: io::Error| {
            Code::INVALID_CONFIG.because(format!("cannot make {}: {error}", to.display()))
        };
        if to.symlink_metadata().is_ok_and(|found| {
            !found.is_dir() || fs::read_dir(to).is_ok_and(|mut entries| entries.next().is_some())
        }) {
            return Err(unusable(io::ErrorKind::AlreadyExists.into())
                .suggest("Name a new folder after the reference."));
        }
        let parent = std::path::absolute(to)
            .map_err(unusable)?
            .parent()
            .map(Path::to_owned)
            .unwrap_or_default();
        let draft = fs::create_dir_all(&parent)
            .and_then(|()| tempfile::tempdir_in(&parent))
            .map_err(unusable)?;
        let mut file = tempfile::tempfile_in(&draft).map_err(unusable)?;
        let pinned = with_memory_limit(self.download(&mut file))
            .await
            .map_err(|error| self.failed("pull", &*error))?;

        let folder = draft.path().join("skill");
        let refused =
            |why: String| Code::INVALID_MANIFEST.because(format!("cannot unpack {pinned}: {why}"));
        bundle::unpack(file, &folder).map_err(|error| refused(error.to_string()))?;
        if !folder.join("SKILL.md").exists() {
            find_manifests(&folder).map_err(|_| refused("it holds no manifest".into()))?;
        }
        check(&Folder::open(&folder).map_err(unusable)?)?;
        fs::rename(folder, to).map_err(unusable)?;
        Ok(pinned)
    }

    async fn download(&self, file: &mut File) -> Result<String, Error> {
        let (manifest, _) = self
            .client
            .pull_manifest_raw(&self.reference, &self.auth, &[OCI_IMAGE_MEDIA_TYPE])
            .await?;
        let found = digest(&manifest);
        if self
            .reference
            .digest()
            .is_some_and(|wanted| wanted != found)
        {
            return Err(BadResponse("the registry gave a manifest with another digest").into());
        }
        let layers = serde_json::from_slice(&manifest)
            .map_or(Vec::new(), |manifest: OciImageManifest| manifest.layers);
        let layer = match &layers[..] {
            [layer]
                if layer.media_type == LAYER_TYPE
                    && layer
                        .digest
                        .strip_prefix("sha256:")
                        .is_some_and(|digest| hex::decode(digest).is_ok()) =>
            {
                layer
            }
            _ => return Err(BadResponse("it is not a skill that `sandbox push` has made").into()),
        };
        let size = u64::try_from(layer.size)
            .ok()
            .filter(|size| *size <= MAX_ARCHIVE_BYTES)
            .ok_or(BadResponse("it is larger than a skill can be"))?;
        // The layer is fetched by its digest alone, because a descriptor can name other hosts to fetch it from.
        let mut chunks = self
            .client
            .pull_blob_stream(&self.reference, layer.digest.as_str())
            .await?;
        let bar = progress::bytes(self.reference.repository(), Some(size));
        let mut hasher = Hasher::default();
        let mut bytes_left = size;
        while let Some(chunk) = chunks.next().await.transpose()? {
            bytes_left = bytes_left
                .checked_sub(chunk.len() as u64)
                .ok_or(BadResponse("its layer is larger than its manifest says"))?;
            hasher.add(&chunk);
            file.write_all(&chunk)?;
            bar.inc(chunk.len() as u64);
        }
        if layer.digest != format!("sha256:{}", hasher.finish()) {
            return Err(BadResponse("the registry gave a layer with another digest").into());
        }
        file.rewind()?;
        Ok(self.pinned(&found))
    }

    fn failed(&self, verb: &str, error: &(dyn std::error::Error + 'static)) -> Failure {
        let message = format!(
            "cannot {verb} {}: {}",
            self.reference,
            text::shorten(&text::root_cause(error), 500)
        );
        match error.downcast_ref() {
            Some(BadResponse(_)) => Code::INVALID_MANIFEST.because(message),
            None => registry::to_failure(error, message),
        }
    }
}

/// The OCI client reads a manifest, a token or an error into memory, however large it is. So `transfer` is ended once
/// this process has grown by more than all of those can need.
async fn with_memory_limit<T>(
    transfer: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let peak = || getrusage(UsageWho::RUSAGE_SELF).map(|usage| usage.max_rss());
    let max_rss_kib = peak()? + MAX_GROWTH_KIB;
    let mut transfer = pin!(transfer);
    poll_fn(|context| {
        if peak()? > max_rss_kib {
            return Poll::Ready(Err(BadResponse("the registry's answer is too large").into()));
        }
        transfer.as_mut().poll(context)
    })
    .await
}

/// A registry sent something that is refused.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct BadResponse(&'static str);

fn digest(content: &[u8]) -> String {
    format!("sha256:{}", sha256(content))
}
