//! Checks of CUDA graph capture, which run on a GPU and, in the test suite, on the stand-in driver.

use std::error::Error;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUstream_flags as Flags, CUstreamCaptureMode as Mode};
use recipe::internal::bench;
use recipe::internal::exec::Options;
use recipe::internal::verify::synthetic::SyntheticModel;
use recipe::{Device, ParamSpec, Recipe};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// Another library's stream, in the first GPU's primary context. It and its graphs last as long as the process.
pub struct Stream(sys::CUstream);

impl Stream {
    pub fn new(flags: Flags) -> Result<Self> {
        let (mut device, mut context, mut stream) = (0, null_mut(), null_mut());
        // SAFETY: each call writes one handle.
        unsafe {
            sys::cuDeviceGet(&mut device, 0).result()?;
            sys::cuDevicePrimaryCtxRetain(&mut context, device).result()?;
            sys::cuCtxPushCurrent_v2(context).result()?;
            sys::cuStreamCreate(&mut stream, flags as u32).result()?;
        }
        Ok(Self(stream))
    }

    /// Captures a step in the strictest mode, after some other work. It gives a function that replays the step.
    pub fn capture(
        &self,
        model: &mut SyntheticModel,
        meanwhile: Box<dyn FnOnce() -> Result + '_>,
    ) -> Result<impl Fn() -> Result + use<>> {
        let (stream, addresses, mut graph, mut replay) = (self.0, model.addresses().to_vec(), null_mut(), null_mut());
        let mut mode = Mode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the handles are live, and the addresses are the trial's own.
        unsafe {
            sys::cuStreamBeginCapture_v2(stream, mode).result()?;
            meanwhile()?;
            model.optimizer.step_raw(&addresses, stream as usize)?;
            sys::cuStreamEndCapture(stream, &mut graph).result()?;
            sys::cuGraphInstantiateWithFlags(&mut replay, graph, 0).result()?;
            sys::cuThreadExchangeStreamCaptureMode(&mut mode).result()?;
        }
        assert_eq!(mode, Mode::CU_STREAM_CAPTURE_MODE_GLOBAL, "the thread's mode was not put back");
        Ok(move || {
            // SAFETY: the graph is live, and the caller keeps the trial.
            Ok(unsafe { sys::cuGraphLaunch(replay, stream).result().and(sys::cuStreamSynchronize(stream).result()) }?)
        })
    }
}

/// Optimizers are destroyed, with steps still queued, and built while another stream captures. The graph and the new
/// optimizer must then both take the steps of an undisturbed one.
pub fn survives_other_optimizers(elements: usize) -> Result {
    let recipe = Recipe::load("adam_fp16")?;
    let specs = [ParamSpec::new("w", &[elements], recipe.dtype())];
    let prepare = || bench::prepare(&recipe, &specs, &Device::cuda(0)?, Options::default());
    let device = Device::cuda(0)?;
    for flags in [Flags::CU_STREAM_NON_BLOCKING, Flags::CU_STREAM_DEFAULT] {
        let (mut plain, mut captured, mut doomed, mut built) = (prepare()?, prepare()?, prepare()?, None);
        plain.step()?;
        captured.step()?;
        device.synchronize()?;
        (0..8).try_for_each(|_| doomed.step())?;
        let replay = Stream::new(flags)?.capture(
            &mut captured,
            Box::new(|| {
                drop(doomed);
                let device = Device::cuda(0)?;
                drop(device.upload(&[1.0_f32])?);
                let builder = recipe::Optimizer::builder(plain.optimizer.recipe()).device(&device);
                built = Some(SyntheticModel::new(builder, Options::default(), &specs)?);
                Ok(())
            }),
        )?;
        let mut built = built.ok_or("nothing was built")?;
        built.follow(&plain)?;
        built.set_grad(0, Some(&plain.grad(0)?))?;
        plain.step()?;
        built.step()?;
        replay()?;
        assert_eq!(plain.optimizer.stats()?.applied, 2);
        for model in [&captured, &built] {
            assert_eq!(model.optimizer.checkpoint()?, plain.optimizer.checkpoint()?);
            assert!(model.weights(0)? == plain.weights(0)?);
        }
    }
    Ok(())
}
