//! Basic authentication against bcrypt hashes.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::HeaderValue;
use serde::Deserialize;
use tokio::sync::Semaphore;

const MAX_REMEMBERED: usize = 256;

/// With none, anyone may ask.
#[derive(Default, Deserialize)]
pub struct Users(BTreeMap<String, Hash>);

impl Users {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
struct Hash(String);

impl TryFrom<String> for Hash {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse::<bcrypt::HashParts>()
            .map_err(|_| "a password must be given as a bcrypt hash")?;
        Ok(Self(text))
    }
}

/// bcrypt is slow on purpose. Guesses take turns on one core, and a known password skips the queue.
pub struct BasicAuth {
    permit: Arc<Semaphore>,
    admitted: Mutex<HashSet<(Hash, Vec<u8>)>>,
}

impl BasicAuth {
    pub fn new() -> Self {
        Self { permit: Arc::new(Semaphore::new(1)), admitted: Mutex::default() }
    }

    pub async fn admits(&self, users: &Users, authorization: Option<&HeaderValue>) -> bool {
        let Some(decoy) = users.0.values().next() else { return true };
        let Some((user, password)) = authorization.and_then(credentials) else { return false };
        // An unknown user takes as long to refuse as a wrong password.
        let hash = users.0.get(&user);
        let attempt = (hash.unwrap_or(decoy).clone(), password);
        let admitted = || self.admitted.lock().unwrap_or_else(PoisonError::into_inner);
        if admitted().contains(&attempt) {
            return hash.is_some();
        }
        let (permit, (Hash(expected), password)) =
            (self.permit.clone().acquire_owned().await, attempt.clone());
        let verify = move || permit.is_ok() && bcrypt::verify(password, &expected).unwrap_or(false);
        let valid = tokio::task::spawn_blocking(verify).await.unwrap_or(false) && hash.is_some();
        if valid {
            let mut admitted = admitted();
            if admitted.len() == MAX_REMEMBERED {
                admitted.clear();
            }
            admitted.insert(attempt);
        }
        valid
    }
}

fn credentials(header: &HeaderValue) -> Option<(String, Vec<u8>)> {
    let (scheme, encoded) = header.to_str().ok()?.split_once(' ')?;
    let pair =
        BASE64_STANDARD.decode(encoded).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    let (user, password) = pair.split_at(pair.iter().position(|&byte| byte == b':')?);
    Some((str::from_utf8(user).ok()?.to_owned(), password[1..].to_vec()))
}
