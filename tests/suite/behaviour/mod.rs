//! What a step promises, written once and run on every back end. Nothing here reads a file of the
//! checkout, so the test binary can be carried to a GPU.
//!
//! Unless a test says otherwise, weights start at 1 and Adam has betas (0.9, 0.999). Each distinct
//! shape of recipe costs two compilations, while numbers are free, so the tests share shapes.

/// Makes a test of each function for each back end.
macro_rules! on_every_backend {
    ($($name:ident),+ $(,)?) => {
        on_every_backend!(@ reference, Reference, cfg(test), $($name)+);
        on_every_backend!(@ cpu, Cpu, cfg(test), $($name)+);
        on_every_backend!(@ cuda_fused, CudaFused, ignore = "needs CUDA: run scripts/test", $($name)+);
        on_every_backend!(@ cuda_split, CudaSplit, ignore = "needs CUDA: run scripts/test", $($name)+);
    };
    (@ $module:ident, $backend:ident, $attribute:meta, $($name:ident)+) => {
        mod $module {$(
            #[test]
            #[$attribute]
            fn $name() {
                super::$name(crate::harness::Backend::$backend);
            }
        )+}
    };
}

mod clock;
mod diverging;
mod groups;
mod interface;
mod layout;
mod meaning;
mod norm;
mod precision;
mod release;
mod resume;
mod scaler;
mod skipping;
mod stalls;
