//! Named fault points, and switches that take a safety mechanism out, for tests.
//! Without the feature `faults` they compile to nothing.
//!
//! The setting `ramal.faults` is a comma-separated list. `name` turns a switch on. `name=action` arms a
//! point: `error`, `panic`, `kill` (SIGKILL), `sleep:MILLISECONDS`, or `lock:KEY` (wait for an advisory lock).

/// Whether a test has turned this switch on. Only for the backend's main thread.
#[inline(always)]
pub fn switched_on(name: &str) -> bool {
    cfg!(feature = "faults") && lookup(name).is_some()
}

/// Does what a test has armed this point with, if anything. Only for the backend's main thread.
#[inline(always)]
pub fn point(name: &str) {
    if cfg!(feature = "faults")
        && let Some(action) = lookup(name)
    {
        act(name, &action);
    }
}

static FAULTS: pgrx::GucSetting<Option<std::ffi::CString>> =
    pgrx::GucSetting::<Option<std::ffi::CString>>::new(None);

pub fn define_setting() {
    if cfg!(feature = "faults") {
        let (context, flags) = (pgrx::GucContext::Suset, pgrx::GucFlags::default());
        pgrx::GucRegistry::define_string_guc(
            c"ramal.faults",
            c"Faults to inject.",
            c"",
            &FAULTS,
            context,
            flags,
        );
    }
}

fn lookup(name: &str) -> Option<String> {
    let faults = FAULTS.get()?;
    faults.to_str().ok()?.split(',').find_map(|fault| {
        let (armed, action) = fault.trim().split_once('=').unwrap_or((fault.trim(), ""));
        (armed == name).then(|| action.to_owned())
    })
}

fn act(name: &str, action: &str) {
    match action.split_once(':').unwrap_or((action, "")) {
        ("panic", _) => panic!("injected panic at {name}"),
        // SAFETY: signals this process only.
        ("kill", _) => _ = unsafe { libc::raise(libc::SIGKILL) },
        ("sleep", milliseconds) => {
            for _ in 0..milliseconds.parse().unwrap_or(0) {
                super::check_for_interrupts();
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        }
        ("lock", key) => {
            _ = super::spi::sql("SELECT pg_catalog.pg_advisory_xact_lock_shared($1::int8)")
                .bind(key)
                .run()
        }
        _ => super::Error::new(super::Code::INTERNAL, format!("injected error at {name}")).raise(),
    }
}
