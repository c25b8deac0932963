//! PEM files as people have them.

use tagwire::{Config, ErrorKind, Result, Tls};

use crate::rig::{identity, join, listen, member, path, plain, run, says, text, with, worker};

fn from_texts(ca: &str, certificate: &str, key: &str) -> Result<Tls> {
    let folder = tempfile::tempdir().unwrap();
    let [ca, certificate, key] =
        [("ca", ca), ("certificate", certificate), ("key", key)].map(|(name, text)| {
            let file = folder.path().join(name);
            std::fs::write(&file, text).unwrap();
            file
        });
    Tls::from_pem_files(ca, certificate, key)
}

/// It works in both roles, with a peer whose files are plain.
fn works(tls: Tls, peer: Tls) {
    run(async {
        join(&worker(with(tls.clone())), &listen(with(peer.clone())).await).await;
        join(&worker(with(peer)), &listen(with(tls)).await).await;
    });
}

/// What editors, mail and tools do to a file.
const MANGLINGS: [fn(&str) -> String; 6] = [
    |text| text.replace('\n', "\r\n"),
    |text| format!("\u{feff}{text}"),
    |text| {
        text.replace("-----BEGIN", "Bag Attributes\n    friendlyName: Zoë\n-----BEGIN")
            + "Regards\n"
    },
    |text| text.lines().map(|line| format!("    {line} \n")).collect(),
    |text| text.trim_end().to_owned(),
    |text| text.replace("-----\n-----BEGIN", "----------BEGIN"),
];

#[test]
fn every_kind_of_key_works() {
    for (certificate, key) in [
        ("ec.pem", "ec.key"),
        ("ec.pem", "ec-sec1.key"),
        ("p384.pem", "p384.key"),
        ("rsa.pem", "rsa.key"),
        ("rsa.pem", "rsa-pkcs1.key"),
        ("ed25519.pem", "ed25519.key"),
    ] {
        let tls = Tls::from_pem_files(path("ca.pem"), path(certificate), path(key));
        works(tls.unwrap(), member("ec.pem"));
    }
}

#[test]
fn a_key_and_a_chain_work_in_any_order_and_any_dress() {
    let ca = text("other-ca.pem") + &text("ca.pem");
    let [key, own, issuer, root] =
        ["ec.key", "chained.pem", "intermediate.pem", "ca.pem"].map(text);
    for parts in
        [[&key, &own, &issuer, &root], [&own, &issuer, &root, &key], [&root, &issuer, &key, &own]]
    {
        for mangle in MANGLINGS {
            let both = mangle(&parts.map(String::as_str).concat());
            works(from_texts(&mangle(&ca), &both, &both).unwrap(), member("ec.pem"));
        }
    }
}

#[test]
fn an_identity_file_of_format_1_stays_readable() {
    let folder = tempfile::tempdir().unwrap();
    let (file, original) = (folder.path().join("a,b"), text("identity-format-1.pem"));
    for mangle in MANGLINGS {
        std::fs::write(&file, mangle(&original)).unwrap();
        works(Tls::from_identity_file(&file).unwrap(), identity());
    }
    plain().set("tls", file.to_str().unwrap()).unwrap().build().unwrap();
    std::fs::write(&file, original.replace("format 1", "format 2")).unwrap();
    says(&Tls::from_identity_file(&file).unwrap_err(), ErrorKind::Config, "upgrade tagwire");
}

#[test]
fn a_wrong_file_is_named_with_its_flaw_and_never_quoted() {
    let [ca, certificate, key] = ["ca.pem", "ec.pem", "ec.key"].map(text);
    let secret = key.lines().nth(2).unwrap();
    for (ca, certificate, key, flaw) in [
        (&ca, &certificate, &text("p384.key"), "/key: the key does not match the certificate in /"),
        (&ca, &certificate, &text("rsa.key"), "/key: the key does not match"),
        (&ca, &certificate, &text("locked.key"), "/key: the key has a passphrase"),
        (&ca, &certificate, &text("locked-old.key"), "/key: the key has a passphrase"),
        (&ca, &certificate, &(text("rsa.key") + &key), "/key: it holds several"),
        (&ca, &certificate, &certificate, "/key: it holds no PEM private key"),
        (&ca, &certificate, &key[..150].to_owned(), "/key: a PEM block has no END line"),
        (&ca, &certificate, &key.replace('\n', " "), "/key: a PEM block"),
        (&ca, &certificate, &key.replace(secret, ""), "/key: the key is damaged"),
        (&ca, &key, &key, "/certificate: it holds no PEM certificate"),
        (&String::new(), &certificate, &key, "/ca: it holds no PEM certificate"),
    ] {
        let error = from_texts(ca, certificate, key).unwrap_err();
        says(&error, ErrorKind::Config, flaw);
        assert!(error.to_string().len() < 200 && !error.to_string().contains(secret), "{error}");
    }
    let error = Tls::from_identity_file(path("absent")).unwrap_err();
    says(&error, ErrorKind::Config, "absent: cannot read it");
    let error = plain().set("tls", &key).unwrap_err();
    says(&error, ErrorKind::Config, "text of a PEM file");
    assert!(!error.to_string().contains(secret));
}

#[test]
fn one_setting_takes_the_files_of_a_ca() {
    let paths = ["ca.pem", "rsa.pem", "rsa.key"].map(|name| path(name).display().to_string());
    let settings = plain().set("tls", &paths.join(", ")).unwrap();
    run(async { drop(join(&worker(settings), &listen(with(member("ec.pem"))).await).await) });
    for wrong in ["", "a,,b", "a,b,c,d"] {
        says(&plain().set("tls", wrong).unwrap_err(), ErrorKind::Config, "CA,CERTIFICATE,KEY");
    }
}

#[test]
fn debug_output_has_nothing_of_an_identity() {
    let shown = |tls| format!("{:?}", Config::builder().tls(tls).build().unwrap());
    assert_eq!(shown(identity()), shown(member("ec.pem")));
    assert!(shown(identity()).contains("Tls { .. }"));
}
