//! The instruction sets of this CPU: a single lane, on ARM also NEON, and on x86 AVX2 and AVX-512.

use std::fmt;

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl Isa {
    /// The one that every CPU of the target has.
    pub const PORTABLE: Self = Self(Kind::Portable);

    /// All of them, from the slowest to the fastest.
    pub fn all() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let wider = {
            let avx2 =
                is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
            [avx2.then_some(Kind::Avx2), (avx2 && is_x86_feature_detected!("avx512f")).then_some(Kind::Avx512)]
        };
        #[cfg(target_arch = "aarch64")]
        let wider = [Some(Kind::Neon)];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let wider = [None];
        [Kind::Portable].into_iter().chain(wider.into_iter().flatten()).map(Self)
    }

    /// The fastest.
    pub fn best() -> Self {
        Self::all().last().unwrap_or(Self::PORTABLE)
    }

    pub(crate) fn kind(self) -> Kind {
        self.0
    }

    /// Calls a function that is compiled, where it is inlined, for this instruction set.
    pub fn call<T>(self, function: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        macro_rules! with {
            ($features:literal) => {{
                #[target_feature(enable = $features)]
                fn call<T>(function: impl FnOnce() -> T) -> T {
                    function()
                }
                // SAFETY: `all` has seen the features.
                unsafe { call(function) }
            }};
        }
        match self.0 {
            Kind::Portable => function(),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => with!("avx2"),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => with!("avx512f"),
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => function(),
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Kind::Portable => "portable SIMD",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => "AVX-512",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => "NEON",
        })
    }
}
