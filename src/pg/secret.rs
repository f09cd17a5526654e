//! Settings that hold a secret.
//!
//! Postgres logs a setting's value when a reload changes it, and shows it to `pg_read_all_settings`. So what Postgres
//! keeps as the value is always empty, and the secret travels beside it as the setting's "extra".
//!
//! Every role can read what `ALTER DATABASE … SET` stores, so there a secret is sealed with a key of the cluster.

use super::{backend, compat, identity, list, text};
use base64::prelude::{BASE64_STANDARD, Engine};
use openssl::symm::{Cipher, decrypt_aead, encrypt_aead};
use pgrx::pg_sys::{self, GucContext, GucSource, NodeTag};
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

static VALUES: [AtomicPtr<c_char>; 2] = [const { AtomicPtr::new(null_mut()) }; 2];
static SECRETS: [AtomicPtr<c_char>; 2] = [const { AtomicPtr::new(null_mut()) }; 2];

static NAMES: [OnceLock<&CStr>; 2] = [const { OnceLock::new() }; 2];

const SEALED: &str = "sealed:";

/// Postgres's hooks take no argument that tells settings apart, so each has a number of its own.
pub struct Secret<const NUMBER: usize>;

impl<const NUMBER: usize> Secret<NUMBER> {
    pub fn define(&self, name: &'static CStr, description: &'static CStr) {
        NAMES[NUMBER].get_or_init(|| name);
        // SAFETY: all that Postgres keeps a pointer to is static.
        unsafe {
            pg_sys::DefineCustomStringVariable(
                name.as_ptr(),
                description.as_ptr(),
                std::ptr::null(),
                VALUES[NUMBER].as_ptr(),
                c"".as_ptr(),
                GucContext::PGC_SUSET,
                pg_sys::GUC_SUPERUSER_ONLY as _,
                Some(hide),
                Some(Self::assign),
                Some(Self::show),
            );
        }
    }

    pub fn get(&self) -> Option<String> {
        let secret = SECRETS[NUMBER].load(Relaxed);
        // SAFETY: Postgres keeps the extra of the current value alive.
        (!secret.is_null())
            .then(|| unsafe { CStr::from_ptr(secret) }.to_string_lossy().into_owned())
    }

    unsafe extern "C-unwind" fn assign(_: *const c_char, secret: *mut c_void) {
        SECRETS[NUMBER].store(secret.cast(), Relaxed);
    }

    unsafe extern "C-unwind" fn show() -> *const c_char {
        let secret = SECRETS[NUMBER].load(Relaxed);
        let may_read =
            || backend::in_transaction() && identity::is_superuser(identity::current_user());
        match secret.is_null() {
            true => c"".as_ptr(),
            false if super::boundary(may_read) => secret,
            false => c"*".as_ptr(),
        }
    }
}

unsafe extern "C-unwind" fn hide(
    value: *mut *mut c_char,
    extra: *mut *mut c_void,
    source: GucSource::Type,
) -> bool {
    // SAFETY: a check hook may rewrite its value in place, and allocates its extra as Postgres will free it.
    unsafe {
        let Some(given) = (!(*value).is_null() && **value != 0).then(|| CStr::from_ptr(*value))
        else {
            return true;
        };
        let is_stored =
            (GucSource::PGC_S_GLOBAL..=GucSource::PGC_S_DATABASE_USER).contains(&source);
        // One that another cluster sealed counts as not set.
        let given = match given.to_bytes().strip_prefix(SEALED.as_bytes()).filter(|_| is_stored) {
            Some(sealed) => super::boundary(|| unseal(sealed)).unwrap_or_default(),
            None => given.to_owned(),
        };
        let length = given.count_bytes();
        **value = 0;
        if length == 0 {
            return true;
        }
        let secret = super::boundary(|| compat::allocate_for_setting(length + 1));
        if !secret.is_null() {
            *extra = libc::strcpy(secret.cast(), given.as_ptr()).cast();
        }
        !secret.is_null()
    }
}

/// From the random bytes in the control file, which standbys and base backups share and no query shows.
fn key() -> [u8; 32] {
    // SAFETY: the nonce has 32 bytes, and lives as long as the server.
    let nonce = unsafe {
        std::slice::from_raw_parts(pg_sys::GetMockAuthenticationNonce().cast::<u8>(), 32)
    };
    // The nonce comes first: a failed login reveals a part of the hash of any name followed by it.
    openssl::sha::sha256(&[nonce, b"ramal secret"].concat())
}

fn seal(secret: &[u8]) -> String {
    let (mut salt, mut tag) = ([0; 12], [0; 16]);
    let sealed = openssl::rand::rand_bytes(&mut salt)
        .and_then(|()| {
            encrypt_aead(Cipher::aes_256_gcm(), &key(), Some(&salt), &[], secret, &mut tag)
        })
        .expect("AES in OpenSSL");
    format!("{SEALED}{}", BASE64_STANDARD.encode([&salt[..], &tag, &sealed].concat()))
}

fn unseal(sealed: &[u8]) -> Option<CString> {
    let bytes = BASE64_STANDARD.decode(sealed).ok()?;
    let (salt, rest) = bytes.split_at_checked(12)?;
    let (tag, sealed) = rest.split_at_checked(16)?;
    CString::new(decrypt_aead(Cipher::aes_256_gcm(), &key(), Some(salt), &[], sealed, tag).ok()?)
        .ok()
}

/// Returns the plan, or a copy with the secret sealed if it would store one for a database or a role.
///
/// # Safety
/// The plan holds a utility statement.
pub(super) unsafe fn with_secret_sealed(
    plan: *mut pg_sys::PlannedStmt,
) -> *mut pg_sys::PlannedStmt {
    // SAFETY: each node's tag is checked before it is read as that node, and only the copy is changed.
    unsafe {
        let setting_of = |plan: *mut pg_sys::PlannedStmt| match (*(*plan).utilityStmt).type_ {
            NodeTag::T_AlterDatabaseSetStmt => {
                (*(*plan).utilityStmt.cast::<pg_sys::AlterDatabaseSetStmt>()).setstmt
            }
            NodeTag::T_AlterRoleSetStmt => {
                (*(*plan).utilityStmt.cast::<pg_sys::AlterRoleSetStmt>()).setstmt
            }
            _ => null_mut(),
        };
        let is_secret = |name| {
            NAMES
                .iter()
                .filter_map(OnceLock::get)
                .any(|known| libc::strcasecmp(known.as_ptr(), name) == 0)
        };
        let setting = setting_of(plan);
        if setting.is_null() || (*setting).name.is_null() || !is_secret((*setting).name) {
            return plan;
        }
        let value = pg_sys::ExtractSetVariableArgs(setting);
        let secret = if value.is_null() { b"" } else { CStr::from_ptr(value).to_bytes() };
        if secret.is_empty() || secret.starts_with(SEALED.as_bytes()) {
            return plan;
        }
        let (copy, mut constant) =
            (pg_sys::copyObjectImpl(plan.cast()).cast(), pg_sys::A_Const::default());
        constant.type_ = NodeTag::T_A_Const;
        constant.val.sval = *pg_sys::makeString(text::to_server(&seal(secret)));
        (*setting_of(copy)).kind = pg_sys::VariableSetKind::VAR_SET_VALUE;
        (*setting_of(copy)).args = list::of([super::memory::boxed(constant)]);
        copy
    }
}
