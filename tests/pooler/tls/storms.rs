//! Handshakes and the pacing of logins.

use rustix::net::{RecvFlags, recv};

use super::{assert_cancels, encrypted, secure_setup};
use crate::support::{Client, Pooler, eventually, message};

const TOKENS: &str = "pgsluice_bucket_passed_total admission.logins";

/// Asks for TLS `count` times, and returns the connections once the pooler has answered or queued each.
fn crowd(pooler: &Pooler, count: usize) -> Vec<Client> {
    let mut crowd: Vec<_> = (0..count).map(|_| pooler.endpoint().open()).collect();
    crowd.iter_mut().for_each(|client| client.send(&[message::tls_request()]));
    let waiting = || pooler.metric("pgsluice_bucket_waiting admission.logins") as usize;
    eventually("each is answered or queued", || answered(&crowd) + waiting() == count);
    crowd
}

fn answer(client: &Client) -> Option<u8> {
    let mut byte = [0];
    recv(client.socket(), &mut byte, RecvFlags::PEEK | RecvFlags::DONTWAIT).ok().map(|_| byte[0])
}

fn answered(crowd: &[Client]) -> usize {
    crowd.iter().filter_map(answer).count()
}

#[test]
fn a_login_with_tls_takes_one_token_whether_or_not_it_waits() {
    let (pki, _database, pooler) = secure_setup("", "admission: {logins: {rate: 20, burst: 1, jitter: 0s}}");
    let endpoint = encrypted(&pki, &pooler);
    std::thread::scope(|scope| (0..20).for_each(|_| drop(scope.spawn(|| endpoint.connect()))));
    assert_eq!(pooler.metric(TOKENS), 20.0);
}

#[test]
fn handshakes_wait_for_tokens_and_a_cancel_goes_ahead_of_them() {
    let settings = "max_clients: 1\nadmission: {logins: {rate: 0.01, burst: 1, jitter: 0s}, queue: {max_wait: 10m}}";
    let (pki, database, pooler) = secure_setup("", settings);
    let endpoint = encrypted(&pki, &pooler);
    let mut client = endpoint.connect();
    let waiting = crowd(&pooler, 200);
    assert!(answered(&waiting) < 100);
    assert_cancels(&database, &mut client, Client::cancel);
    assert_eq!(pooler.metric(TOKENS), 1.0);
}

#[test]
fn a_handshake_that_finds_the_queue_full_is_refused_with_the_cause() {
    let settings = "admission: {logins: {rate: 0.01, burst: 1, jitter: 0s}, queue: {max_length: 1}}";
    let (_pki, _database, pooler) = secure_setup("", settings);
    let mut crowd = crowd(&pooler, 100);
    let refused = crowd.iter_mut().find(|client| answer(client) == Some(b'E')).unwrap();
    assert!(refused.receive().field('M').contains("admission.logins"));
}
