//! Who is refused, and what both sides say.

use std::sync::atomic::Ordering::Relaxed;

use tagwire::{ErrorKind, Tls, TlsMode};

use crate::rig::{
    identity, join, listen, member, path, plain, refused, run, says, text, with, worker,
};
use crate::spy::Spy;

/// Certificates of `ec.key` that are of no use, and the reason.
const FLAWED: [(&str, &str); 5] = [
    ("foreign.pem", "not trusted"),
    ("self-signed.pem", "not trusted"),
    ("chained.pem", "not trusted"),
    ("expired.pem", "expired"),
    ("early.pem", "check both clocks"),
];

#[test]
fn a_listener_refuses_before_any_transport_is_involved_and_goes_on() {
    run(async {
        let (far, spy) = Spy::worker(with(member("ec.pem")), None);
        let listener = far.listen("127.0.0.1:0").await.unwrap();
        refused(plain(), &listener, "this side has no identity", "the peer has no identity").await;
        for (certificate, why) in FLAWED {
            refused(with(member(certificate)), &listener, why, why).await;
        }
        refused(with(member("server-only.pem")), &listener, "clientAuth", "clientAuth").await;
        let other_mode = with(member("ec.pem")).tls_mode(TlsMode::Authenticate);
        let (near, far) =
            ("authenticate and the peer's is encrypt", "encrypt and the peer's is auth");
        refused(other_mode, &listener, near, far).await;
        assert_eq!(spy.connects.load(Relaxed), 0);

        join(&worker(with(member("ec.pem"))), &listener).await;
        assert_eq!(spy.connects.load(Relaxed), 1);
    });
}

#[test]
fn a_connecting_side_refuses_too() {
    run(async {
        let own = || with(member("ec.pem"));
        let (near, far) = ("the peer has no identity", "this side has no identity");
        refused(own(), &listen(plain()).await, near, far).await;
        for (certificate, why) in FLAWED {
            refused(own(), &listen(with(member(certificate))).await, why, why).await;
        }
    });
}

#[test]
fn a_shared_identity_admits_only_itself() {
    run(async {
        let listener = listen(with(identity())).await;
        // This one trusts the listener, so that it is the listener which must object.
        let outsider =
            Tls::from_pem_files(path("identity-format-1.pem"), path("ec.pem"), path("ec.key"));
        let outsider = with(outsider.unwrap()).tls_name("*");
        refused(outsider, &listener, "refused this side's certificate", "not trusted").await;
        let stranger = listen(with(member("ec.pem"))).await;
        refused(with(identity()), &stranger, "the same identity file", "not trusted").await;
        join(&worker(with(identity())), &listener).await;
    });
}

#[test]
fn a_certificate_that_is_trusted_as_it_is_still_expires() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        for (name, valid) in [
            ("self-signed.pem", true),
            ("self-signed-expired.pem", false),
            ("ec.pem", true),
            ("expired.pem", false),
        ] {
            let file = folder.path().join(name);
            std::fs::write(&file, text(name) + &text("ec.key")).unwrap();
            for tls in [Tls::from_identity_file(&file), Tls::from_pem_files(&file, &file, &file)] {
                let settings = with(tls.unwrap()).tls_name("*");
                let listener = listen(settings.clone()).await;
                match valid {
                    true => drop(join(&worker(settings), &listener).await),
                    false => refused(settings, &listener, "days ago", "expired").await,
                }
            }
        }
    });
}

#[test]
fn a_revocation_list_beside_the_ca_is_honoured() {
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let ca = folder.path().join("ca.pem");
        std::fs::write(&ca, text("ca.pem") + &text("crl.pem")).unwrap();
        let strict = with(Tls::from_pem_files(ca, path("ec.pem"), path("ec.key")).unwrap());
        let listener = listen(strict.clone()).await;
        refused(with(member("revoked.pem")), &listener, "revoked", "revoked").await;
        join(&worker(with(member("ec.pem"))), &listener).await;
        refused(strict, &listen(with(member("revoked.pem"))).await, "revoked", "revoked").await;
    });
}

#[test]
fn with_a_ca_the_listener_must_have_the_name_that_was_dialled() {
    run(async {
        let listener = listen(with(member("localhost.pem"))).await;
        let (port, near) = (listener.local_addr().port(), worker(with(member("ec.pem"))));
        near.connect(format!("localhost:{port}")).await.unwrap();
        near.connect(("localhost", port)).await.unwrap();
        refused(with(member("ec.pem")), &listener, "name \"127.0.0.1\"", "tls_name").await;
        for name in ["localhost", "*"] {
            let near = worker(with(member("ec.pem")).tls_name(name));
            near.connect(listener.local_addr()).await.unwrap();
        }

        let by_address = listen(with(member("ec.pem"))).await;
        let port = by_address.local_addr().port();
        near.connect(format!("127.0.0.1:{port}")).await.unwrap();
        let error = near.connect(("localhost", port)).await.unwrap_err();
        says(&error, ErrorKind::Authentication, "name \"localhost\"");
    });
}

#[test]
fn a_fixed_name_is_required_of_both_sides() {
    run(async {
        let named = || with(member("ec.pem")).tls_name("cluster.test");
        let (listener, unnamed) = (listen(named()).await, with(member("localhost.pem")));
        refused(unnamed.clone(), &listener, "cluster.test", "cluster.test").await;
        refused(named(), &listen(unnamed).await, "cluster.test", "cluster.test").await;
        join(&worker(named()), &listener).await;
    });
    let error = with(identity()).tls_name("not a name").build().unwrap_err();
    says(&error, ErrorKind::Config, "tls_name");
}
