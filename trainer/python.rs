//! Calls into `recipe_optim._train`, for a command that runs inside a Python process.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Error, ErrorKind, Result};

/// The Python process around a command.
pub trait PythonHost {
    /// Answers a request with a reply. Each is JSON and a block of bytes. The error is an exception that escaped.
    fn answer(&self, request: &str, data: &[u8]) -> Result<(String, Vec<u8>), String>;
}

#[derive(Deserialize)]
struct Reply {
    value: Value,
    warnings: Vec<String>,
    error: Option<Failure>,
}

#[derive(Deserialize)]
struct Failure {
    is_usage: bool,
    message: String,
}

/// The runner's methods, and the warnings that they have given.
pub struct Runner<'a> {
    host: &'a dyn PythonHost,
    pub(super) warnings: Vec<String>,
}

/// This process's place among those that torchrun has started.
#[derive(Deserialize)]
pub struct Place {
    pub rank: u32,
    pub ranks: u32,
}

impl<'a> Runner<'a> {
    pub fn new(host: &'a dyn PythonHost) -> Self {
        Self { host, warnings: Vec::new() }
    }

    /// Meets the other ranks, if there are any. Rank 0 alone goes on with the command, and the others follow its calls.
    pub fn join(&mut self, device: &str, shard: bool) -> Result<Place> {
        self.call("join", json!({ "device": device, "shard": shard }), &[])
    }

    pub(super) fn call<R: DeserializeOwned>(&mut self, method: &str, arguments: Value, data: &[u8]) -> Result<R> {
        Ok(self.exchange(method, arguments, data)?.0)
    }

    /// Calls a method whose result is bytes.
    pub(super) fn fetch(&mut self, method: &str, arguments: Value, data: &[u8]) -> Result<Vec<u8>> {
        Ok(self.exchange::<()>(method, arguments, data)?.1)
    }

    fn exchange<R: DeserializeOwned>(&mut self, method: &str, arguments: Value, data: &[u8]) -> Result<(R, Vec<u8>)> {
        let broken =
            |why: String| Error::new(ErrorKind::Device, format!("the Python package's `{method}` failed: {why}"));
        let (reply, data) = self.host.answer(&json!([method, arguments]).to_string(), data).map_err(broken)?;
        let reply: Reply = serde_json::from_str(&reply).map_err(|cause| broken(cause.to_string()))?;
        self.warnings.extend(reply.warnings);
        if let Some(Failure { is_usage, message }) = reply.error {
            return Err(Error::new(if is_usage { ErrorKind::Usage } else { ErrorKind::Device }, message));
        }
        Ok((serde_json::from_value(reply.value).map_err(|cause| broken(cause.to_string()))?, data))
    }
}
