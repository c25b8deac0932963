//! What each mode gives an endpoint, and configurations of the user's own.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::version::{TLS12, TLS13};
use rustls::{
    CipherSuiteCommon, ClientConfig, RootCertStore, ServerConfig, SupportedProtocolVersion,
    Tls13CipherSuite,
};
use tagwire::{Access, ErrorKind, Tag, Tls, TlsMode};

use crate::rig::{identity, join, listen, member, path, plain, refused, run, says, with, worker};
use crate::spy::Spy;

fn der(name: &str) -> CertificateDer<'static> {
    CertificateDer::from_pem_file(path(name)).unwrap()
}

#[test]
fn an_endpoint_reports_the_peers_certificate_and_the_mode() {
    run(async {
        for (mode, name) in [(TlsMode::Encrypt, "encrypt"), (TlsMode::Authenticate, "authenticate")]
        {
            let listener = listen(with(member("ec.pem")).tls_mode(mode)).await;
            let (near, far) =
                join(&worker(with(member("localhost.pem")).tls_mode(mode)), &listener).await;
            assert_eq!(near.peer_certificate(), Some(&der("ec.pem")[..]));
            assert_eq!(far.peer_certificate(), Some(&der("localhost.pem")[..]));
            assert_eq!(near.transport().detail("tls"), Some(name));
        }
        let (near, _far) = join(&worker(plain()), &listen(plain()).await).await;
        assert_eq!((near.peer_certificate(), near.transport().detail("tls")), (None, None));
    });
}

#[test]
fn only_the_mode_that_does_not_encrypt_shows_memory_to_a_transport_and_has_datagrams() {
    run(async {
        for mode in [TlsMode::Encrypt, TlsMode::Authenticate] {
            let (worker, spy) =
                Spy::worker(with(identity()).transports(["shm"]).tls_mode(mode), None);
            let (near, far) = join(&worker, &worker.listen("127.0.0.1:0").await.unwrap()).await;
            let buffer = worker.register(worker.alloc(1 << 20).await.unwrap()).await.unwrap();
            let region = worker.expose(buffer, Access::READ | Access::WRITE).await.unwrap();
            near.put(region.key(), 0, vec![7; 1 << 20]).await.unwrap();
            assert!(near.get(region.key(), 0, 1 << 20).await.unwrap()[..] == [7; 1 << 20]);
            assert_eq!(spy.memory_calls.load(Relaxed) == 0, mode == TlsMode::Encrypt);

            for datagrams in <[_; 2]>::from(tokio::join!(near.datagrams(), far.datagrams())) {
                match mode {
                    TlsMode::Encrypt => {
                        says(&datagrams.unwrap_err(), ErrorKind::Unavailable, "tls_mode")
                    }
                    _ => drop(datagrams.unwrap()),
                }
            }
        }
    });
}

/// A configuration as rustls's manual builds it, and the ways to get it wrong.
struct Own {
    provider: CryptoProvider,
    version: &'static SupportedProtocolVersion,
    certificate: &'static str,
    presents: bool,
    asks: bool,
}

impl Default for Own {
    fn default() -> Self {
        #[allow(deprecated, reason = "only for its lack of post-quantum key exchange")]
        let provider = rustls::crypto::ring::default_provider();
        Self { provider, version: &TLS13, certificate: "ec.pem", presents: true, asks: true }
    }
}

impl Own {
    fn settings(self) -> tagwire::ConfigBuilder {
        let (provider, mut roots) = (Arc::new(self.provider), RootCertStore::empty());
        roots.add(der("ca.pem")).unwrap();
        let (chain, key) =
            (vec![der(self.certificate)], PrivateKeyDer::from_pem_file(path("ec.key")).unwrap());
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[self.version])
            .unwrap()
            .with_root_certificates(roots.clone());
        let client = match self.presents {
            true => client.with_client_auth_cert(chain.clone(), key.clone_key()).unwrap(),
            false => client.with_no_client_auth(),
        };
        let verifier = match self.asks {
            true => WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                .build()
                .unwrap(),
            false => WebPkiClientVerifier::no_client_auth(),
        };
        let server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[self.version])
            .unwrap()
            .with_client_cert_verifier(verifier);
        with(Tls::from_rustls_0_23(client, server.with_single_cert(chain, key).unwrap()))
    }
}

#[test]
fn a_rustls_configuration_works_and_is_given_the_host_name() {
    run(async {
        let own = worker(Own::default().settings());
        join(&own, &listen(with(member("ec.pem"))).await).await;
        join(&worker(with(member("ec.pem"))), &listen(Own::default().settings()).await).await;

        let listener =
            listen(Own { certificate: "localhost.pem", ..Own::default() }.settings()).await;
        own.connect(("localhost", listener.local_addr().port())).await.unwrap();
        refused(Own::default().settings(), &listener, "127.0.0.1", "wrong name").await;
    });
}

#[test]
fn a_rustls_configuration_cannot_do_without_tls_1_3_or_either_certificate() {
    run(async {
        let old = || Own { version: &TLS12, ..Own::default() }.settings();
        refused(old(), &listen(old()).await, "TLS 1.3", "TLS 1.3").await;
        let listener = listen(with(member("ec.pem"))).await;
        refused(old(), &listener, "ProtocolVersion", "incompatible").await;
        let anonymous = Own { presents: false, ..Own::default() }.settings();
        refused(anonymous, &listener, "no certificate", "no certificate").await;
        let trusting = listen(Own { asks: false, ..Own::default() }.settings()).await;
        refused(with(member("ec.pem")), &trusting, "must ask for one", "must ask for one").await;
    });
}

/// With the real limit, keys are renewed after 256 GiB, or 16 million small messages.
#[test]
fn keys_are_renewed_in_mid_stream() {
    let mut own = Own::default();
    let usual = own.provider.cipher_suites[0].tls13().unwrap();
    let common = CipherSuiteCommon { confidentiality_limit: 20, ..usual.common };
    let brief: &Tls13CipherSuite = Box::leak(Box::new(Tls13CipherSuite { common, ..*usual }));
    own.provider.cipher_suites = vec![brief.into()];
    let settings = own.settings();
    run(async {
        let (near, far) = join(&worker(settings.clone()), &listen(settings).await).await;
        for (round, len) in [4 << 20, 8].into_iter().chain([100; 100]).enumerate() {
            for (from, to) in [(&near, &far), (&far, &near)] {
                from.send(Tag(1), vec![round as u8; len]).await.unwrap();
                assert!(to.recv(Tag(1)).await.unwrap()[..] == vec![round as u8; len]);
            }
        }
        near.close().await.unwrap();
    });
}
