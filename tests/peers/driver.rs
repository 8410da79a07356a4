//! Takes the steps that standard input describes, and prints what each one left. Both are JSON.
//!
//! The tests beside this file run it, to compare the library's rules with their outside references.

use std::collections::BTreeMap;
use std::error::Error;

use recipe::{DType, Optimizer, Param, ParamSpec, Recipe};
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize)]
struct Run {
    recipe: String,
    head_dim: usize,
    params: Vec<Tensor>,
    /// For each step, a gradient for each parameter.
    grads: Vec<Vec<Vec<f32>>>,
    /// The state to print.
    states: Vec<String>,
}

#[derive(Deserialize)]
struct Tensor {
    name: String,
    shape: Vec<usize>,
    values: Vec<f32>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let Run { recipe, head_dim, mut params, grads, states } = serde_json::from_reader(std::io::stdin().lock())?;
    let specs: Vec<_> = params.iter().map(|param| ParamSpec::new(&param.name, &param.shape, DType::F32)).collect();
    let mut optimizer = Optimizer::builder(&Recipe::parse(&recipe)?).head_dim(head_dim).build(&specs)?;
    for grads in &grads {
        let lent = params.iter_mut().zip(grads).map(|(param, grad)| Param::slices(&mut param.values, Some(grad)));
        optimizer.step(&mut lent.collect::<Vec<_>>())?;
        let mut tensors = BTreeMap::new();
        for Tensor { name, values, .. } in &params {
            let mut arrays = BTreeMap::from([("param", values.clone())]);
            for state in &states {
                arrays.insert(state, optimizer.state(name, state)?);
            }
            tensors.insert(name, arrays);
        }
        println!("{}", json!({ "stats": optimizer.stats()?, "tensors": tensors }));
    }
    Ok(())
}
