//! Settings and counters. They belong to the calling thread, so that tests can run side by side.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::CString;
use std::mem::ManuallyDrop;

use crate::capture::Captures;
use crate::fault::{Fault, Result, bail};

const DEFAULTS: &str = "sms=2 order=forward lockstep=1 cooperative=1 share=100 driver_version=13000 devices=1 fail=";
pub const COUNTERS: &str =
    "launches syncs allocations frees copies bytes_read bytes_written stream_bytes_read stream_bytes_written";

/// The order in which blocks, and the warps of a block, take their turns.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Order {
    #[default]
    Forward,
    Reverse,
    Shuffle(u64),
}

#[derive(Clone, Copy, Default)]
pub struct Settings {
    pub sms: u16,
    pub order: Order,
    pub lockstep: bool,
    pub cooperative: bool,
    /// The percentage of the device that a cooperative launch may use.
    pub share: u8,
    pub driver_version: u16,
    pub devices: u8,
}

/// A driver call that is made to fail, every time or only the `nth`.
struct Injection {
    call: String,
    code: u32,
    nth: Option<u64>,
    seen: u64,
}

#[derive(Default)]
pub struct Control {
    pub settings: Settings,
    /// Those of [`COUNTERS`] that have counted anything.
    pub counters: HashMap<&'static str, u64>,
    /// The depth of the context stack. There is only the primary context to push.
    pub contexts: usize,
    pub captures: Captures,
    pub last_fault: CString,
    injection: Option<Injection>,
    bad_variable: Option<String>,
}

/// Lends the calling thread's state to `action`.
pub fn with<T>(action: impl FnOnce(&mut Control) -> T) -> T {
    thread_local! {
        // Never dropped, because the destructors of the caller's own thread-locals may still free device memory.
        static CONTROL: ManuallyDrop<RefCell<Control>> = ManuallyDrop::new(RefCell::new(Control::from_environment()));
    }
    CONTROL.with(|control| action(&mut control.borrow_mut()))
}

impl Control {
    fn from_environment() -> Self {
        let mut control = Self::default();
        for (key, default) in DEFAULTS.split(' ').filter_map(|setting| setting.split_once('=')) {
            let variable = format!("SIM_CUDA_{}", key.to_uppercase());
            let value = std::env::var(&variable).unwrap_or_else(|_| default.into());
            if control.set(key, &value).is_none() {
                control.bad_variable = Some(format!("{variable}={value}"));
            }
        }
        control
    }

    pub fn count(&mut self, counter: &'static str, amount: u64) {
        *self.counters.entry(counter).or_default() += amount;
    }

    /// Changes a setting, unless the key or the value is not valid.
    pub fn set(&mut self, key: &str, value: &str) -> Option<()> {
        let settings = &mut self.settings;
        match (key, value) {
            ("sms", _) => settings.sms = value.parse().ok().filter(|&sms| sms > 0)?,
            ("order", "forward") => settings.order = Order::Forward,
            ("order", "reverse") => settings.order = Order::Reverse,
            ("order", seed) => settings.order = Order::Shuffle(seed.parse().ok()?),
            ("lockstep", "0" | "1") => settings.lockstep = value == "1",
            ("cooperative", "0" | "1") => settings.cooperative = value == "1",
            ("share", _) => settings.share = value.parse().ok().filter(|&share| share <= 100)?,
            ("driver_version", _) => settings.driver_version = value.parse().ok()?,
            ("devices", _) => settings.devices = value.parse().ok()?,
            ("fail", "") => self.injection = None,
            ("fail", _) => {
                let mut parts = value.splitn(3, ':');
                let call = parts.next()?.into();
                let code = parts.next()?.parse().ok().filter(|&code| code > 0)?;
                let nth = parts.next().map(str::parse).transpose().ok().filter(|&nth| nth != Some(0))?;
                self.injection = Some(Injection { call, code, nth, seen: 0 });
            }
            _ => return None,
        }
        Some(())
    }

    /// Decides whether a call goes ahead.
    pub fn admit(&mut self, call: &str) -> Result {
        if let Some(variable) = &self.bad_variable {
            bail!(INVALID_VALUE, "{variable} is not valid");
        }
        if let Some(injection) = self.injection.as_mut().filter(|injection| injection.call == call) {
            injection.seen += 1;
            if injection.nth.is_none_or(|nth| nth == injection.seen) {
                return Err(Fault::new(injection.code, "injected failure"));
            }
        }
        Ok(())
    }
}
