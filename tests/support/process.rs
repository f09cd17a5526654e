//! Programs, signals and directories of the sandbox.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

pub fn variable(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set: run tests with scripts/test.sh"))
}

/// The directory of the sandbox that the tests run in.
pub fn sandbox() -> PathBuf {
    variable("RAMAL_SANDBOX").into()
}

/// A name that no other test has, in this run or a recent one.
pub fn unique(prefix: &str) -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}_{}_{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed))
}

/// A path, not yet made, that the next run of the tests cleans up.
pub fn private_path(kind: &str) -> PathBuf {
    let parent = sandbox().join("private");
    std::fs::create_dir_all(&parent).unwrap();
    parent.join(unique(kind))
}

/// A new directory that Postgres can read, whichever user it runs as.
pub fn scratch_directory() -> PathBuf {
    let path = private_path("scratch");
    std::fs::create_dir(&path).unwrap();
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
    path
}

pub fn script(name: &str) -> Command {
    Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts").join(name))
}

/// A port that no other server of any sandbox has, or is about to take.
pub fn free_port() -> u16 {
    let mut shell = Command::new("bash");
    shell.args(["-c", "source scripts/lib/common.sh; free_port"]);
    output(shell.current_dir(env!("CARGO_MANIFEST_DIR"))).trim().parse().unwrap()
}

/// Runs a program that must succeed, and returns its standard output.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let program = command.get_program().display().to_string();
    let result = command.output().unwrap_or_else(|error| panic!("{program}: {error}"));
    let stdout = String::from_utf8_lossy(&result.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&result.stderr);
    let arguments: Vec<_> = command.get_args().collect();
    assert!(
        result.status.success(),
        "{program} {arguments:?}: {}\n{stdout}{stderr}",
        result.status
    );
    stdout
}

pub fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    let bytes = std::fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    String::from_utf8_lossy(&bytes).into_owned()
}

pub fn copy_directory(from: &Path, to: &Path) {
    let _ = std::fs::remove_dir_all(to);
    output(Command::new("cp").arg("-a").arg(from).arg(to));
}

/// Sends a signal, such as `libc::SIGKILL`, to one process. False if it was gone.
pub fn signal(pid: i32, signal: i32) -> bool {
    assert!(pid > 1, "{pid} is not one process");
    // SAFETY: kill takes no pointer.
    unsafe { libc::kill(pid, signal) == 0 }
}

/// Keeps a mirror's worker still until the result is dropped. It is stopped in its sleep, where it holds no lock on
/// the WAL. `None` if it has gone.
pub fn pause_worker(session: &mut super::Session, pid: i32) -> Option<impl Drop + use<>> {
    let is_busy = format!(
        "SELECT count(*) FROM pg_stat_activity WHERE pid = {pid} AND wait_event_type IS DISTINCT FROM 'Extension'"
    );
    loop {
        session.wait_for(&is_busy, "0");
        let paused = signal(pid, libc::SIGSTOP)
            .then(|| scopeguard::guard((), move |()| _ = signal(pid, libc::SIGCONT)));
        if session.value(&is_busy) == "0" {
            return paused;
        }
    }
}

/// A zombie has no working directory.
pub fn alive(pid: i32) -> bool {
    let link = std::fs::read_link(format!("/proc/{pid}/cwd"));
    !link.is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
}

/// Says that the running test is skipped, past the capture of its output.
pub fn skip(why: &str) {
    let thread = std::thread::current();
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {why}", thread.name().unwrap_or("test"));
}

/// The resident memory that a process does not share, in megabytes.
pub fn private_memory(pid: i32) -> f64 {
    let status = read(format!("/proc/{pid}/status"));
    let (_, rest) = status.split_once("RssAnon:").unwrap();
    rest.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
}

/// The most `private_memory` that a process was seen to have while `work` ran.
pub fn peak_memory_during<T>(pid: i32, work: impl FnOnce() -> T) -> f64 {
    let (working, watched) = std::sync::mpsc::channel::<()>();
    let watcher = std::thread::spawn(move || {
        let mut peak = private_memory(pid);
        while watched.recv_timeout(Duration::from_millis(5)) == Err(RecvTimeoutError::Timeout) {
            peak = peak.max(private_memory(pid));
        }
        peak
    });
    work();
    drop(working);
    watcher.join().unwrap()
}
