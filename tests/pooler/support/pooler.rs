//! The pgsluice program, running on loopback.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{Client, DEADLINE, Endpoint, eventually};

pub struct Pooler {
    pub port: u16,
    pub http_port: u16,
    /// Holds `pgsluice.yaml`, the log and the Unix socket.
    pub folder: TempDir,
    name: String,
    process: Child,
}

impl Pooler {
    /// `settings` need no `listen` or `http`. `name` is the user and the database that `connect` asks for.
    pub fn start(settings: &str, name: &str) -> Self {
        Self::start_with(Command::new(env!("CARGO_BIN_EXE_pgsluice")), settings, name)
    }

    /// `program` must become pgsluice, with the arguments that are added to it.
    pub fn start_with(mut program: Command, settings: &str, name: &str) -> Self {
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        let file = folder.path().join("pgsluice.yaml");
        fs::write(&file, settings).unwrap();
        let process = program
            .args(["--http", "127.0.0.1:0", "--listen", "127.0.0.1:0", "--listen"])
            .args([folder.path(), &file])
            .stderr(File::create(folder.path().join("log")).unwrap())
            .spawn()
            .unwrap();
        let mut pooler = Self { port: 0, http_port: 0, folder, name: name.into(), process };
        eventually("the pooler listens", || {
            assert!(pooler.process.try_wait().unwrap().is_none(), "the pooler exited");
            pooler.log().contains(".s.PGSQL.")
        });
        (pooler.port, pooler.http_port) = (pooler.logged_port("listening"), pooler.logged_port("serving HTTP"));
        pooler
    }

    fn logged_port(&self, event: &str) -> u16 {
        let log = self.log();
        let line = log.lines().find(|line| line.contains(event)).unwrap();
        let digits = line.split_once("127.0.0.1:").unwrap().1.split(|c: char| !c.is_ascii_digit()).next();
        digits.unwrap().parse().unwrap()
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint::tcp(self.port, &self.name, &self.name)
    }

    #[track_caller]
    pub fn connect(&self) -> Client {
        self.endpoint().connect()
    }

    /// A client of the console, as the process's own user.
    #[track_caller]
    pub fn console(&self) -> Client {
        let user = uzers::get_current_username().unwrap().into_string().unwrap();
        Endpoint::unix(self.folder.path(), self.port, &user, "pgsluice").connect()
    }

    /// Replaces the settings file, without telling the process.
    pub fn rewrite(&self, settings: &str) {
        fs::write(self.folder.path().join("pgsluice.yaml"), settings).unwrap();
    }

    #[track_caller]
    pub fn reload(&self, settings: &str) {
        self.rewrite(settings);
        self.console().run("RELOAD");
    }

    /// Some columns of a SHOW command's rows, with `|` between the values.
    #[track_caller]
    pub fn show(&self, topic: &str, columns: &[&str]) -> Vec<String> {
        let replies = self.console().run(&format!("SHOW {topic}"));
        let (mut rest, mut names) = (&replies.0[0].body[2..], Vec::new());
        while let Some(end) = rest.iter().position(|byte| *byte == 0) {
            names.push(String::from_utf8_lossy(&rest[..end]));
            rest = &rest[end + 19..];
        }
        let places: Vec<_> =
            columns.iter().map(|column| names.iter().position(|name| name == column).unwrap()).collect();
        let pick = |values: Vec<String>| places.iter().map(|&place| &*values[place]).collect::<Vec<_>>().join("|");
        replies.tagged(b'D').map(|row| pick(row.values())).collect()
    }

    #[track_caller]
    pub fn await_row(&self, topic: &str, columns: &[&str], row: &str) {
        eventually(&format!("SHOW {topic} has {row}"), || self.show(topic, columns).iter().any(|found| found == row));
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join("log")).unwrap()).into()
    }

    /// The status and the body.
    pub fn http(&self, path: &str) -> (u16, String) {
        let mut stream = TcpStream::connect(("127.0.0.1", self.http_port)).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
    }

    /// The sum of a metric's series. `selector` is its name, then any text that the labels must contain, such as
    /// `pgsluice_pins reason="lock"`.
    pub fn metric(&self, selector: &str) -> f64 {
        let (name, label) = selector.split_once(' ').unwrap_or((selector, ""));
        let page = self.http("/metrics").1;
        let series = page.lines().filter(|line| line.split(['{', ' ']).next() == Some(name) && line.contains(label));
        series.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum()
    }

    #[track_caller]
    pub fn await_metric(&self, selector: &str, value: u32) {
        eventually(&format!("{selector} is {value}"), || self.metric(selector) == f64::from(value));
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    /// Resident, without the program's own code.
    pub fn memory_kib(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn await_exit(&mut self) -> ExitStatus {
        eventually("the pooler exits", || self.process.try_wait().unwrap().is_some());
        self.process.wait().unwrap()
    }
}

impl Drop for Pooler {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
        let log = self.log();
        if std::thread::panicking() {
            eprintln!("the pooler's log:\n{log}");
        } else {
            assert!(!log.contains("panicked"), "the pooler panicked:\n{log}");
        }
    }
}
