//! Compiles a training recipe into one fused optimizer step.
