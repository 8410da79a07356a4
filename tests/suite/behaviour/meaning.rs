//! A rule means what it says, whatever the compiler moves, merges or leaves out.

use recipe::{DType, Recipe};

use crate::harness::*;

on_every_backend!(
    a_guard_keeps_a_division_by_zero_out_of_a_reduction,
    a_guard_for_each_element_keeps_it_out_too,
    a_factor_may_lie_beyond_the_range_of_an_element,
    a_tiny_condition_is_true,
    the_largest_element_equals_its_amax,
    a_sum_of_huge_elements_is_finite,
    the_norm_of_one_element_is_its_size,
    the_cosine_of_a_large_number_is_accurate,
    momentum_may_warm_up_from_zero,
    a_default_follows_a_formula,
    a_reduction_over_all_uses_each_groups_own_rate,
    a_reset_starts_a_tensor_without_a_gradient_from_its_weights,
    a_start_value_reduces_over_tensors_without_a_gradient_too,
    reset_state_restarts_run_level_state,
    a_reset_leaves_the_clips_state_alone,
    a_rule_may_have_32_hyperparameters,
);

fn optimizer(hypers: &str, body: &str, rest: &str) -> Recipe {
    Recipe::parse(&format!("optimizer.source = '''optimizer own(lr = 0.1{hypers}) {{ {body} }}'''\n{rest}")).unwrap()
}

fn clip(body: &str, rest: &str) -> Recipe {
    let optimizer = "optimizer = { rule = 'sgd', lr = 1 }";
    Recipe::parse(&format!("{optimizer}\nclip.source = '''clip own() {{ {body} }}'''\n{rest}")).unwrap()
}

fn a_guard_keeps_a_division_by_zero_out_of_a_reduction(on: Backend) {
    let body = "state v
        let u = if t > 1 then grad / sqrt(v) else 0
        v = v + grad^2
        param = param - lr * u / (1 + rms(u, tensor))";
    let mut model = on.model(&optimizer("", body, ""), &vectors(&[2]));
    for expected in [1.0, 0.95] {
        assert_eq!(model.step_all(1.0).diverged, None);
        all_near(&model.weights(0), &[expected]);
    }
}

fn a_guard_for_each_element_keeps_it_out_too(on: Backend) {
    let recipe = clip("grad = if grad != 0 then grad / norm(grad, tensor) else 0", "");
    let mut model = on.model(&recipe, &vectors(&[2, 2]));
    assert!(!model.step(&[&[3.0, 4.0], &[0.0]]).skipped);
    all_near(&[model.weights(0), model.weights(1)].concat(), &[0.4, 0.2, 1.0, 1.0]);
}

fn a_factor_may_lie_beyond_the_range_of_an_element(on: Backend) {
    let mut model = on.model(&clip("grad = grad / norm(grad, tensor)", ""), &vectors(&[2, 2]));
    (0..2).for_each(|n| model.set_weights(n, &[3.0]));
    assert!(!model.step(&[&[1e-39, 0.0], &[0.0, -3e38]]).skipped);
    all_near(&[model.weights(0), model.weights(1)].concat(), &[2.0, 3.0, 3.0, 4.0]);

    // The two factors are multiplied first, and no f32 holds their product.
    let recipe = optimizer(", gain = 1e30", "param = param - lr * (grad * gain * gain) * 1e-25", "");
    let mut model = on.model(&with(recipe, "optimizer.lr=1e5"), &vectors(&[2]));
    model.set_weights(0, &[3.0]);
    model.step(&[&[2_f64.powi(-133) as f32, 0.0]]);
    all_near(&model.weights(0), &[3.0 - 1e40 * 2_f64.powi(-133), 3.0]);
}

fn a_tiny_condition_is_true(on: Backend) {
    let body = "param = param - lr * (if sum(grad^2, tensor) then sign(grad) else 2)";
    let mut model = on.model(&optimizer("", body, ""), &vectors(&[1, 1]));
    model.step(&[&[1e-30], &[0.0]]);
    all_near(&[model.weights(0), model.weights(1)].concat(), &[0.9, 0.8]);
}

fn the_largest_element_equals_its_amax(on: Backend) {
    let body = "let u = grad * lr\n param = if abs(u) == amax(u, row) then 0 else param";
    let mut model = on.model(&optimizer("", body, ""), &tensors(DType::F32, &[&[50, 4]]));
    model.step_random(0);
    assert!(model.weights(0).chunks(4).all(|row| row.iter().sum::<f32>() == 3.0));
}

fn a_sum_of_huge_elements_is_finite(on: Backend) {
    let mut model = on.model(&optimizer("", "param = mean(param, tensor) - lr * grad", ""), &vectors(&[300]));
    model.set_weights(0, &[3e38]);
    model.step_all(1.0);
    all_near(&model.weights(0), &[3e38]);
}

fn the_norm_of_one_element_is_its_size(on: Backend) {
    let recipe = clip("grad = grad / norm(grad, block)", "group = [{ max_ndim = 1, block = 'element' }]");
    let mut model = on.model(&recipe, &vectors(&[2]));
    assert!(!model.step(&[&[1e-30, -1e30]]).skipped);
    all_near(&model.weights(0), &[0.0, 2.0]);
}

fn the_cosine_of_a_large_number_is_accurate(on: Backend) {
    let body = "report coarse = cos(2 ^ (step * 60) * 1e-3)\n param = cos(grad) + 0 * lr";
    let mut model = on.model(&optimizer("", body, ""), &vectors(&[4]));
    let grads = [1e-3, -12345.678, 7e9, 3e18];
    for step in 0..18 {
        let found = model.step(&[&grads]).reports["coarse"];
        assert!((found - (2_f64.powi(step * 60) * 1e-3).cos()).abs() < 1e-14, "{found} in step {step}");
    }
    all_near(&model.weights(0), &grads.map(|grad| f64::from(grad).cos()));
}

fn momentum_may_warm_up_from_zero(on: Backend) {
    let mut model = on.model(&rule("sgd", "optimizer.lr=0.1 optimizer.momentum=min(0.9,step/5)"), &vectors(&[1]));
    let (mut velocity, mut weight) = (0.0, 1.0);
    for step in 0..30 {
        model.step_all(1.0);
        velocity = (f64::from(step) / 5.0).min(0.9) * velocity + 1.0;
        weight -= 0.1 * velocity;
    }
    assert!((weight + 18.55).abs() < 0.005);
    all_near(&model.weights(0), &[weight]);
}

fn a_default_follows_a_formula(on: Backend) {
    let hypers = ", beta2 = 0.5, beta3 = sqrt(beta2)";
    let recipe = optimizer(hypers, "param = param - lr * beta3 * grad", "optimizer.beta2 = '1 - 1 / (step + 2)'");
    let (mut model, mut weight) = (on.model(&recipe, &vectors(&[1])), 1.0);
    for beta2 in [0.5_f64, 2.0 / 3.0, 0.75] {
        model.step_all(1.0);
        weight -= 0.1 * beta2.sqrt();
        all_near(&model.weights(0), &[weight]);
    }
}

fn a_reduction_over_all_uses_each_groups_own_rate(on: Backend) {
    let groups = "group = [{ match = 'b', lr = 0.2 }, { match = 'c', lr_scale = 0.5 }]";
    let mut model = on.model(&optimizer("", "param = param - sum(lr * abs(grad), all)", groups), &vectors(&[1, 1, 1]));
    model.step(&[&[1.0], &[-2.0], &[4.0]]);
    (0..3).for_each(|n| all_near(&model.weights(n), &[0.3]));
}

fn a_reset_starts_a_tensor_without_a_gradient_from_its_weights(on: Backend) {
    let body = "state size per tensor = norm(param, tensor)
        state scaled = param / amax(param, tensor)
        size = 2 * size
        scaled = 2 * scaled
        param = param - lr * grad";
    let mut model = on.model(&optimizer("", body, "reset.at = [1]"), &vectors(&[2, 2]));
    model.step_all(0.0);
    assert!(model.step(&[&[1.0], NONE]).reset);
    all_near(&model.state("b", "size"), &[2_f64.sqrt()]);
    all_near(&model.state("b", "scaled"), &[1.0]);
}

fn a_start_value_reduces_over_tensors_without_a_gradient_too(on: Backend) {
    let body = "state share per tensor = norm(param, tensor) / norm(param, all)\n param = param - lr * share * grad";
    let mut model = on.model(&optimizer("", body, "reset = { at = [1], restart_count = false }"), &vectors(&[1, 2]));
    model.step_all(0.0);
    model.set_weights(1, &[3.0, 4.0]);
    assert!(model.step(&[&[0.0], NONE]).reset);
    all_near(&[model.state("a", "share"), model.state("b", "share")].concat(), &[1.0, 5.0].map(|n| n / 26_f64.sqrt()));
}

fn reset_state_restarts_run_level_state(on: Backend) {
    let body = "state d per run\n state e per run = 5\n d = d + 1\n e = e + 1
        report d = d\n report e = e\n param = param - lr * grad";
    let recipe = optimizer("", body, "");
    let mut model = on.model(&recipe, &vectors(&[1]));
    model.step_all(1.0);
    assert_eq!(model.step_all(1.0).reports.into_values().collect::<Vec<_>>(), [2.0, 7.0]);
    model.optimizer().reset_state(None).unwrap();

    // The restart outlasts a skipped step and a checkpoint.
    model.step_all(INF);
    let mut resumed = on.model(&recipe, &vectors(&[1]));
    resumed.optimizer().restore(&model.checkpoint()).unwrap();
    for model in [&mut model, &mut resumed] {
        assert_eq!(model.step_all(1.0).reports.into_values().collect::<Vec<_>>(), [1.0, 6.0]);
        assert_eq!(model.step_all(1.0).reports.into_values().collect::<Vec<_>>(), [2.0, 7.0]);
    }
}

fn a_reset_leaves_the_clips_state_alone(on: Backend) {
    let recipe = clip("state seen per tensor = 10\n seen = seen + 1", "reset.at = [1]");
    let mut model = on.model(&recipe, &vectors(&[1, 1]));
    model.step_all(1.0);
    model.step(&[&[1.0], NONE]);
    model.optimizer().reset_state(Some(&["a"])).unwrap();
    model.step_all(1.0);
    assert_eq!([model.state("a", "clip.seen"), model.state("b", "clip.seen")], [[13.0], [12.0]]);
}

fn a_rule_may_have_32_hyperparameters(on: Backend) {
    let hypers: String = (1..=32).map(|n| format!(", h{n} = {n}")).collect();
    let terms: String = (1..=32).map(|n| format!(" + max(grad, h{n})")).collect();
    let mut model = on.model(&optimizer(&hypers, &format!("param = param - lr{terms}"), ""), &vectors(&[1]));
    model.step_all(1.0);
    all_near(&model.weights(0), &[528.9]);
}
