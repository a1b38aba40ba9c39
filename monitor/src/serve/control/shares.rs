//! Shares the daemon between the users who call it, so that one user's excess costs only that user.

use std::collections::HashMap;
use std::mem::Discriminant;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::OwnedMutexGuard;

use super::Request;
use crate::domain::ids::Uid;

/// Each user may have this many connections, whatever the others have.
const OWN_CONNECTIONS: usize = 16;
/// This bounds the connections of a great many uids together.
const MAX_CONNECTIONS: usize = 4096;

/// The connections of one class of users.
pub struct Connections {
    /// While fewer than this many are open in all, a user may have more than their own.
    shared: usize,
    open: Mutex<HashMap<Uid, usize>>,
}

/// Dropping this gives the connection's place back.
pub struct Place<'a> {
    connections: &'a Connections,
    uid: Uid,
}

impl Connections {
    pub fn new(shared: usize) -> Self {
        Self { shared, open: Mutex::default() }
    }

    pub fn admit(&self, uid: Uid) -> Option<Place<'_>> {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        let own = open.get(&uid).copied().unwrap_or(0);
        let limit = if own < OWN_CONNECTIONS { MAX_CONNECTIONS } else { self.shared };
        if open.values().sum::<usize>() >= limit {
            return None;
        }
        open.insert(uid, own + 1);
        Some(Place { connections: self, uid })
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut open = self.connections.open.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(own) = open.remove(&self.uid)
            && own > 1
        {
            open.insert(self.uid, own - 1);
        }
    }
}

type RequestKind = Discriminant<Request>;
type Turn = tokio::sync::Mutex<()>;

/// Lets each user have one large answer of each kind in our memory. The histories of all users
/// together are then no larger than one reader's.
#[derive(Default)]
pub struct Turns(Mutex<HashMap<(Uid, RequestKind), Weak<Turn>>>);

impl Turns {
    /// Waits until the user's earlier answers of this kind have been sent. A small one needs no turn.
    pub async fn take(&self, uid: Uid, request: &Request) -> Option<OwnedMutexGuard<()>> {
        use Request::{Descent, History, Leftovers, Status};
        if !matches!(request, Status | Descent | History { .. } | Leftovers) {
            return None;
        }
        Some(self.turn(uid, request).lock_owned().await)
    }

    fn turn(&self, uid: Uid, request: &Request) -> Arc<Turn> {
        let mut turns = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let known = turns.entry((uid, std::mem::discriminant(request))).or_default();
        let turn = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&turn);
        turn
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_uids_together_have_a_bound_and_a_closed_connection_frees_its_place() {
        let connections = Connections::new(0);
        let uids = (0..).flat_map(|uid| [Uid(uid); OWN_CONNECTIONS]);
        let places = Vec::from_iter(uids.map_while(|uid| connections.admit(uid)));
        assert_eq!(places.len(), MAX_CONNECTIONS);
        drop(places);
        assert!(connections.open.lock().unwrap().is_empty());
    }
}
