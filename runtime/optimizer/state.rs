//! Reading and resetting one parameter's state.

use super::Optimizer;
use crate::Result;
use crate::compiler::front::{lower, suggest};
use crate::compiler::ir::{Array, Level, Role, TensorField};
use crate::error::bail;
use crate::runtime::device::Element;
use crate::runtime::device::isa::Isa;
use crate::runtime::exec::cpu;
use crate::runtime::layout::parts::Part;

impl Optimizer {
    /// A parameter's state under its rule's name for it, such as `exp_avg`, decoded to f32.
    ///
    /// A clip rule's state is called `clip.NAME`. State with a start other than 0 reads as 0 until the
    /// first applied step.
    pub fn state(&self, param: &str, state: &str) -> Result<Vec<f32>> {
        let tensor = self.tensor(param)?;
        let names: Vec<&str> =
            self.arrays(tensor).iter().skip(Array::GRAD + 1).map(|array| array.name.as_str()).collect();
        let Some(position) = names.iter().position(|&name| name == state) else {
            let hint = if names.is_empty() { "its rule holds none".to_owned() } else { suggest(state, &names) };
            bail!(Parameter, "`{param}` has no state called `{state}`; {hint}");
        };
        self.decode(tensor, Array::GRAD + 1 + position, None)
    }

    /// A parameter at master precision, given the values that it has now.
    pub fn master_weights<T: Element>(&self, param: &str, values: &[T]) -> Result<Vec<f32>> {
        let tensor = self.tensor(param)?;
        let spec = &self.binding.tensors[tensor].spec;
        if (T::DTYPE, values.len()) != (spec.dtype, spec.elements()) {
            bail!(
                Parameter,
                "`{param}` has {} {} elements, not {} {}",
                spec.elements(),
                spec.dtype,
                values.len(),
                T::DTYPE
            );
        }
        match self.arrays(tensor).iter().position(|array| array.role == Role::MasterCopy) {
            Some(copy) => self.decode(tensor, copy, None),
            None => self.decode(tensor, Array::PARAM, Some(values.as_ptr() as u64)),
        }
    }

    /// How many updates a parameter has had since its count was last restarted.
    pub fn update_count(&self, param: &str) -> Result<u64> {
        Ok(self.field(TensorField::Count)?[self.tensor(param)?] as u64)
    }

    /// Returns the optimizer's state and the update count to their start, for the named parameters or
    /// for all, as a zero `[reset]` does. Their rules' run-level state starts again with the next step.
    /// Weights, the scaler, the clock and the clip rule's state stay.
    pub fn reset_state(&mut self, params: Option<&[&str]>) -> Result<()> {
        self.before_writing_state()?;
        let tensors: Vec<usize> = match params {
            Some(names) => names.iter().map(|name| self.tensor(name)).collect::<Result<_>>()?,
            None => (0..self.binding.tensors.len()).collect(),
        };
        for tensor in tensors {
            let is_owned = |part: &&Part| self.arrays(tensor)[part.array].role == Role::OptimizerState;
            let workspace = &self.compiled.workspace;
            let mut ranges: Vec<_> = workspace.parts[tensor].iter().filter(is_owned).map(|p| p.bytes.clone()).collect();
            // At a count of 0 the step puts in any other start value itself.
            let count = workspace.offset(workspace.field(TensorField::Count)) + 8 * tensor;
            ranges.push(count..count + 8);
            let memory = &mut self.compiled.workspace.memory;
            ranges.into_iter().try_for_each(|bytes| memory.zero(bytes.start, bytes.len(), self.stream))?;
            let rule = &self.binding.classes[self.binding.tensors[tensor].variant].bound.rule;
            for state in lower::restarts(rule) {
                let variable = self.compiled.plan.variables.iter().position(|name| *name == state);
                let variables = &mut self.compiled.workspace.variables;
                variable.into_iter().try_for_each(|n| variables.write(8 * n, &[1.0_f64], self.stream))?;
            }
        }
        Ok(())
    }

    pub(crate) fn arrays(&self, tensor: usize) -> &[Array] {
        &self.compiled.program.variants[self.binding.tensors[tensor].variant].arrays
    }

    fn tensor(&self, name: &str) -> Result<usize> {
        let tensors = &self.binding.tensors;
        match tensors
            .iter()
            .position(|tensor| tensor.name == name || tensor.spec.names.iter().any(|alias| alias == name))
        {
            Some(tensor) => Ok(tensor),
            None => bail!(Parameter, "no trained parameter is called `{name}`; the first is `{}`", tensors[0].name),
        }
    }

    /// Decodes an array. A parameter's main part is at a host address that the caller has checked.
    fn decode(&self, tensor: usize, array: usize, main: Option<u64>) -> Result<Vec<f32>> {
        self.compiled.runner.wait_for_commit()?;
        let (workspace, Array { level, format, .. }) = (&self.compiled.workspace, &self.arrays(tensor)[array]);
        // Read as whole words, which are aligned for any format. Every part has room after it for that.
        let [first, second] = [0, 1].map(|index| {
            let part = workspace.parts[tensor].iter().find(|part| (part.array, part.index) == (array, index));
            part.map_or(Ok(vec![]), |part| workspace.memory.read::<u32>(part.bytes.start, part.bytes.len().div_ceil(4)))
        });
        let (first, second, tensor) = (first?, second?, &self.binding.tensors[tensor]);
        let rows = if *level == Level::Element { tensor.spec.own_rows() } else { 1 };
        let parts = [main.unwrap_or(first.as_ptr() as u64), second.as_ptr() as u64];
        // SAFETY: the parts are copies of the array's own.
        Ok(unsafe { cpu::decode_all(Isa::best(), *format, parts, tensor.items(*level), rows) })
    }
}
