//! A caller whose thread flushes subnormals to zero, or rounds in another direction.

use std::arch::asm;

use recipe::{Device, Optimizer, Param};

use crate::harness::*;

/// The control bits that flush subnormals, and those that round towards zero.
const ODD_MODES: [u32; 2] = if cfg!(target_arch = "x86_64") { [0x8040, 0x6000] } else { [1 << 24, 3 << 22] };

/// Flips bits of the thread's control register, and gives the odd modes that were on before.
fn flip(bits: u32) -> u32 {
    let mut old = 0_u64;
    // SAFETY: the tests do no arithmetic of their own until they have flipped the bits back.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        {
            asm!("stmxcsr [{}]", in(reg) &raw mut old);
            asm!("ldmxcsr [{}]", in(reg) &(old as u32 ^ bits));
        }
        #[cfg(target_arch = "aarch64")]
        {
            asm!("mrs {}, fpcr", inout(reg) old);
            asm!("msr fpcr, {}", in(reg) old ^ u64::from(bits));
        }
    }
    old as u32 & (ODD_MODES[0] | ODD_MODES[1])
}

#[test]
fn set_up_steps_and_decoding_give_the_usual_bits_and_leave_the_callers_mode() {
    let tiny_constant = "optimizer tiny(lr = 1) { state exp_avg_sq\n exp_avg_sq = exp_avg_sq + 1e-20 * 1e-20\n\
        param = param - lr * grad }";
    let recipes = [
        rule("adam", "optimizer.eps=1e-30"),
        rule("adam", "precision.state=bf16"),
        recipe::Recipe::parse(&format!("optimizer.source = '''{tiny_constant}'''")).unwrap(),
    ];
    let grad = vec![1e-18_f32; 300_000];
    for recipe in recipes {
        let run = |mode: u32| {
            let mut weights = vec![1e-3_f32; grad.len()];
            flip(mode);
            let builder = Optimizer::builder(&recipe).device(&Device::cpu_with_threads(3));
            let mut optimizer = builder.build(&vectors(&[grad.len()])).unwrap();
            (0..2).for_each(|_| optimizer.step(&mut [Param::slices(&mut weights, Some(&grad))]).unwrap());
            let state = optimizer.state("a", "exp_avg_sq").unwrap();
            assert_eq!(flip(mode), mode);
            assert!(state.iter().all(|value| value.is_subnormal()), "with {mode:#x}: {:e}", state[0]);
            (weights, state)
        };
        let usual = run(0);
        assert!(ODD_MODES.into_iter().all(|mode| run(mode) == usual));
    }
}
