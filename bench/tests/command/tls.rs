//! `keygen`, `--tls` and `TAGWIRE_TLS`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::harness::{Folder, Process, pair, run, server, tagwire};

fn keygen(folder: &Folder, name: &str) -> String {
    let file = folder.0.join(name).display().to_string();
    run(&format!("keygen {file}")).ok();
    file
}

#[test]
fn keygen_writes_a_private_file_and_never_over_another() {
    let folder = Folder::new("keygen");
    let file = keygen(&folder, "id");
    let text = fs::read_to_string(&file).unwrap();
    assert!(text.starts_with("tagwire identity, format 1\n"));
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o7777, 0o600);
    run(&format!("keygen {file}")).failed(1, &[&file, "exists"]);
    assert_eq!(fs::read_to_string(&file).unwrap(), text);

    symlink(folder.0.join("elsewhere"), folder.0.join("link")).unwrap();
    run(&format!("keygen {}/link", folder.0.display())).failed(1, &["exists"]);
    assert!(!folder.0.join("elsewhere").exists());
    run(&format!("keygen {}/no/id", folder.0.display())).failed(1, &["cannot write"]);
    run(&format!("send_bw --tls {file}.absent")).failed(2, &["id.absent", "cannot read"]);
}

#[test]
fn tests_and_comparisons_run_encrypted() {
    let folder = Folder::new("encrypted");
    let tls = format!("--tls {}", keygen(&folder, "id"));
    for test in ["send_bw", "write_bw", "read_lat"] {
        let (client, server) = pair(test, &tls, &format!("{tls} -n 20 --verify"));
        client.ok().says(&["TLS", "encrypt"]);
        server.ok();
    }
    run(&format!("compare {tls} -D 1 -s 8 --repeat 1 --transport tcp"))
        .ok()
        .says(&["TLS", "encrypt"]);
}

#[test]
fn a_server_turns_strangers_away_and_goes_on() {
    let folder = Folder::new("strangers");
    let (ours, theirs) = (keygen(&folder, "ours"), keygen(&folder, "theirs"));
    let (mut server, port) = server(&format!("send_lat --tls {ours}"));
    let client = format!("send_lat -n 20 -p {port} 127.0.0.1");
    run(&client).failed(1, &["this side has no identity"]);
    server.line_with("the peer has no identity");
    run(&format!("{client} --tls {theirs}")).failed(1, &["not trusted"]);
    server.line_with("not trusted");

    let mut member = tagwire(&client);
    member.env("TAGWIRE_TLS", &ours);
    Process::start(member).wait().ok().says(&["TLS", "encrypt"]);
    server.wait().ok();
}
