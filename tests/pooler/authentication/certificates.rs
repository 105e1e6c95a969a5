//! Logins that depend on TLS: client certificates, channel binding, and passwords for the server to check.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::*;
use crate::support::Pki;
use crate::support::message::{message, tls_request};

const LISTED: &str = "users: {NAME: {password: secret}}";

fn secure(scene: &Scene, pki: &Pki, settings: &str) -> Pooler {
    scene.pooler(&format!("tls: {{{}, ca: {}}}\n{settings}", pki.pair("server"), pki.path("ca.crt")))
}

/// Ends TLS with a certificate of its own, and passes everything on to `port` inside new TLS. Returns its own port.
fn intercept(pki: &Pki, port: u16) -> (u16, tokio::runtime::Runtime) {
    pki.issue("middle", "ca", "middle", "subjectAltName=DNS:localhost");
    let certificate = CertificateDer::from_pem_file(pki.path("middle.crt")).unwrap();
    let key = PrivateKeyDer::from_pem_file(pki.path("middle.key")).unwrap();
    let builder = ServerConfig::builder_with_provider(pki.client_config(&[]).crypto_provider().clone());
    let config = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)
        .unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    let connector = tokio_rustls::TlsConnector::from(pki.client_config(&[]));
    let relay = move |mut near: TcpStream| {
        let (acceptor, connector) = (acceptor.clone(), connector.clone());
        async move {
            let mut far = TcpStream::connect(("127.0.0.1", port)).await?;
            near.read_u64().await?;
            far.write_all(&tls_request()).await?;
            near.write_u8(far.read_u8().await?).await?;
            let mut far = connector.connect("localhost".try_into().unwrap(), far).await?;
            tokio::io::copy_bidirectional(&mut acceptor.accept(near).await?, &mut far).await
        }
    };
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_io().build().unwrap();
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let own_port = listener.local_addr().unwrap().port();
    runtime.spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            tokio::spawn(relay(near));
        }
    });
    (own_port, runtime)
}

#[test]
fn a_certificate_logs_in_under_its_own_name_or_one_that_a_map_gives() {
    let (scene, pki) = (Scene::new(), Pki::default());
    pki.issue("own", "ca", &scene.name, "");
    pki.issue("service", "ca", &scene.fill("NAME.svc"), "");
    pki.self_signed("forged", &scene.name, "-newkey ed25519");
    let [own, service, forged] =
        ["own", "service", "forged"].map(|name| pki.libpq_pair(name) + " password='' sslmode=require");
    let pooler = secure(&scene, &pki, &format!("auth: {{method: cert}}\n{LISTED}"));
    scene.admits(&pooler, &own);
    scene.refuses(&pooler, &service, "certificate authentication failed");
    scene.refuses(&pooler, "sslmode=disable", "requires a valid client certificate");
    assert!(scene.log_in(&pooler, &forged).is_err());

    scene.write("hba", "hostssl postgres all all cert clientname=DN map=whole\nhostssl all all all cert map=services");
    scene.write("ident", "services /^(.*)\\.svc$ \\1\nwhole CN=NAME NAME");
    let pooler = secure(&scene, &pki, &format!("auth: {{hba_file: FILES/hba, ident_file: FILES/ident}}\n{LISTED}"));
    scene.admits(&pooler, &service);
    scene.refuses(&pooler, &own, "certificate authentication failed");
    scene.admits(&pooler, &format!("{own} dbname=postgres"));
    scene.refuses(&pooler, &format!("{service} dbname=postgres"), "certificate authentication failed");
}

#[test]
fn clientcert_asks_for_a_certificate_as_well_as_the_password() {
    let (scene, pki) = (Scene::new(), Pki::default());
    pki.issue("own", "ca", &scene.name, "");
    pki.issue("other", "ca", "other", "");
    let [own, other] = ["own", "other"].map(|name| pki.libpq_pair(name));
    scene.write(
        "hba",
        "hostssl postgres all all md5 clientcert=verify-full\nhostssl all all all md5 clientcert=verify-ca",
    );
    let pooler = secure(&scene, &pki, &format!("auth: {{hba_file: FILES/hba}}\n{LISTED}"));
    scene.admits(&pooler, &other);
    scene.refuses(&pooler, "", "requires a valid client certificate");
    scene.refuses(&pooler, &format!("{other} password=wrong"), WRONG_PASSWORD);
    scene.refuses(&pooler, &format!("{other} dbname=postgres"), "certificate authentication failed");
    scene.admits(&pooler, &format!("{own} dbname=postgres"));
}

#[test]
fn a_clients_scram_is_bound_to_our_certificate() {
    let (scene, pki) = (Scene::new(), Pki::default());
    let pooler = secure(&scene, &pki, LISTED);
    scene.admits(&pooler, "channel_binding=require");
    let (port, _relay) = intercept(&pki, pooler.port);
    scene.admits(&pooler, &format!("port={port} sslmode=require channel_binding=disable"));
    scene.refuses(&pooler, &format!("port={port} sslmode=require"), "channel binding check failed");

    let endpoint = Endpoint { tls: Some(pki.client_config(&[])), ..pooler.endpoint() };
    let mut client = endpoint.open();
    client.send(&[endpoint.startup_packet()]);
    client.until(b'R');
    client.send(&[message(b'p', &[b"SCRAM-SHA-256\0\0\0\0\x09y,,n=,r=x"])]);
    assert!(client.receive().field('M').contains("the offer did not reach the client"));
}

#[test]
fn our_scram_is_bound_to_the_servers_certificate_as_the_settings_say() {
    let (scene, pki) = (Scene::on(&Postgres::start()), Pki::default());
    let rules = "host postgres all all trust\nhost template1 all all password\nhost all all all scram-sha-256";
    pki.secure(&scene.database.server, "server", rules);
    let through = |port: u16, tls: &str| {
        scene.pooler(&format!("databases: {{'*': {{host: 127.0.0.1, port: {port}, server_tls: {{{tls}}}}}}}\n{LISTED}"))
    };
    let port = scene.database.server.port;
    let pooler = through(port, "channel_binding: require");
    scene.admits(&pooler, "");
    scene.refuses(&pooler, "dbname=postgres", "does not offer SCRAM with channel binding");
    scene.refuses(&pooler, "dbname=template1", "does not offer SCRAM with channel binding");
    let (port, _relay) = intercept(&pki, port);
    scene.refuses(&through(port, "mode: require"), "", "channel binding check failed");
    scene.admits(&through(port, "mode: require, channel_binding: disable"), "");
}

#[test]
fn an_unlisted_user_may_log_in_from_afar_over_tls() {
    let (scene, pki) = (Scene::new(), Pki::default());
    let pooler = secure(&scene, &pki, "proxy_protocol: {trusted: [127.0.0.1/32]}");
    let endpoint = Endpoint { tls: Some(pki.client_config(&[])), ..pooler.endpoint() };
    assert_eq!(from_address(&endpoint, "192.0.2.7"), Ok(()));
}

#[test]
fn a_serial_number_may_be_longer_than_the_standard_allows() {
    let (scene, pki) = (Scene::new(), Pki::default());
    std::fs::write(pki.path("ca.srl"), "7A".repeat(24) + "\n").unwrap();
    pki.issue("server", "ca", "server", "subjectAltName=DNS:localhost");
    let pooler = secure(&scene, &pki, &format!("auth: {{method: cert}}\n{LISTED}"));
    for extensions in ["", "extendedKeyUsage=clientAuth"] {
        pki.issue("own", "ca", &scene.name, extensions);
        let der = CertificateDer::from_pem_file(pki.path("own.crt")).unwrap();
        assert!(der.windows(23).any(|bytes| bytes == [0x7a; 23]));
        scene.admits(&pooler, &(pki.libpq_pair("own") + " password='' sslmode=require"));
    }
}
