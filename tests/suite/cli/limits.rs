//! The limits of `docs/limits.md`, in a process with little memory and a small stack.

use super::*;

/// 256 MiB, and the stack that Rust gives a thread. The limit on CPU time only turns a hang into a failure.
const CAP: &str = "ulimit -v 262144; ulimit -s 2048; ulimit -t 120";

fn capped(sandbox: &CliSandbox, line: &str) -> Outcome {
    let outcome = Outcome::of(&mut after_shell(CAP, &sandbox.command(line)));
    assert!(outcome.stderr.len() < 10_000, "{line}: a message of {} bytes", outcome.stderr.len());
    outcome
}

fn check(text: &str) -> Outcome {
    let sandbox = CliSandbox::new();
    sandbox.write("large.toml", text);
    capped(&sandbox, "check large.toml")
}

fn adamw(rest: &str) -> String {
    format!("[optimizer]\nrule = 'adamw'\n{rest}")
}

fn inline(hypers: &str, body: &str) -> String {
    format!("optimizer.source = '''optimizer large(lr = 1{hypers}) {{\n{body}\nparam = grad }}'''\n")
}

/// The text for each number below `count`, with that number for `@`.
fn numbered(count: usize, text: &str) -> String {
    (0..count).map(|n| text.replace('@', &n.to_string())).collect()
}

fn nested(count: usize, open: &str, core: &str, close: &str) -> String {
    [&open.repeat(count), core, &close.repeat(count)].concat()
}

/// This many lines that each lengthen one chain by 100 terms.
fn chain(lines: usize) -> String {
    format!("let a = grad\n{}report r = sum(a, all)", format!("let a = -a{}\n", "*t".repeat(49)).repeat(lines))
}

#[test]
fn past_a_limit_the_refusal_names_it() {
    let variants = |count| numbered(count, "[[group]]\nmax_ndim = 1\nlr = 'step + @'\n");
    let minuses = "-".repeat(250);
    let cases = [
        ("#".repeat(2 << 20), "1 MiB"),
        (adamw(&format!("lr = {}", nested(400_000, "[", "", "]"))), "32 levels of brackets"),
        (adamw(&format!("{}a = 1", "a.".repeat(400_000))), "32 levels of brackets"),
        (
            adamw(&format!("lr = {}", nested(78, &format!("{{{}a=", "a.".repeat(78)), "1", "}"))),
            "32 levels of brackets",
        ),
        (adamw(&numbered(100_000, "k@=1\n")), "32768 keys"),
        (adamw(&format!("betas = [{}]", "1,".repeat(400_000))), "32768 keys"),
        (adamw(&format!("{} = [{}]", "s".repeat(400_000), "1,".repeat(30_000))), "256 bytes in a key"),
        (adamw(&format!("[[group]]\nmatch = '{}'", "*a".repeat(400_000))), "4096 bytes in a glob"),
        (adamw(&"[[group]]\nmax_ndim = 1\n".repeat(4097)), "4096 groups"),
        (adamw(&format!("lr = '{}1'", "1+".repeat(400_000))), "65536 bytes"),
        (inline("", &"#".repeat(65_536)), "65536 bytes"),
        (inline("", &format!("let a = {}", nested(33, "(", "1", ")"))), "32 levels of parentheses"),
        (inline("", &format!("let a = {}1", "if t then 1 else ".repeat(65))), "64 `if`s"),
        (inline("", &format!("let a = {}1", "-".repeat(60_000))), "8192 numbers"),
        (inline("", &format!("let a = {}1", "2^".repeat(128))), "128 levels of operations"),
        (inline("", &format!("let a = {}", nested(31, &format!("{minuses}("), "1", ")"))), "128 levels of operations"),
        (inline("", &chain(82)), "8192 numbers"),
        (inline("", &format!("state a{} = 1{}", numbered(99, ", s@"), "+1".repeat(50))), "8192 numbers"),
        (inline(&numbered(128, ", h@ = 1"), ""), "128 hyperparameters"),
        (inline("", &format!("state a{}", numbered(128, ", s@"))), "128 states"),
        (inline("", &numbered(129, "report r@ = 1\n")), "128 reports"),
        (inline("", &numbered(129, "default lr = 1 for \"@\"\n")), "128 defaults"),
        (adamw(&variants(4000)), "256 variants"),
        (inline("", &chain(80)) + &variants(200), "100000 operations"),
    ];
    for (text, limit) in cases {
        check(&text).exits(2).says(limit).says("large.toml");
    }
    let deep = format!("check adam_fp16 --set clip={}", nested(78, &format!("{{{}a=", "a.".repeat(78)), "1", "}"));
    capped(&CliSandbox::new(), &deep).exits(2).says("32 levels of brackets");
}

#[test]
fn up_to_the_limits_a_recipe_is_compiled() {
    let deepest = nested(32, "abs(", &format!("{}{}grad", "if t then 1 else ".repeat(64), "-".repeat(31)), ")");
    let cases = [
        inline("", &format!("let a = {deepest}")),
        inline("", &chain(81)),
        inline("", &format!("let a = grad\n{}report r = sum(a, all)", "let a = if t then a * t else -a\n".repeat(64))),
        inline(
            "",
            &format!(
                "let a = grad\n{}report r = sum(a, all)",
                format!("let a = {}\n", nested(32, "abs(", "a", ")")).repeat(247)
            ),
        ),
        inline(&numbered(127, ", h@ = 1"), &numbered(128, "state s@\ns@ = s@ + grad\nreport r@ = @\n")),
        adamw(&numbered(4096, "[[group]]\nmax_ndim = @\n")),
        adamw(&numbered(255, "[[group]]\nmax_ndim = 1\nlr = 'step + @'\n")),
    ];
    for text in cases {
        check(&text).exits(0).prints("passes in one launch");
    }
}

#[test]
fn globs_take_little_more_memory_than_their_text() {
    let long = ["a", "*a", "?", "{a,b}", "[!a]"].map(|part| part.repeat(4000 / part.len()));
    let groups = long.iter().map(|glob| adamw(&numbered(250, &format!("[[group]]\nmatch = '{glob}@'\n"))));
    let others = [
        adamw(&numbered(4096, "[[group]]\nmatch = '*.layers.@.*'\n")),
        adamw(&format!("[[group]]\nmatch = [{}]", numbered(32_000, "'*.layers.@.{q,k}_proj.*',"))),
        inline("", &numbered(15, &format!("default lr = 1 for \"{}@\"\n", long[1]))),
        inline("", &format!("default lr = 1 for \"a\"{}", numbered(6000, ",\"*@*\""))),
    ];
    for text in groups.chain(others) {
        check(&text).exits(0).prints("passes in one launch");
    }
}

#[test]
fn a_mistake_in_a_huge_line_gets_a_short_message() {
    check(&adamw(&format!("{}lrr = 1", " ".repeat(100_000)))).exits(2).says("large.toml:3:100001").says("`lr`?");
    check(&format!("optimizer.rule = '{}'", "a".repeat(1_000_000))).exits(2).says("unknown optimizer rule `aaa");
}

#[test]
#[cfg(feature = "trainer")]
fn a_huge_checkpoint_is_refused_by_its_header() {
    let foreign = br#"{"w":{"dtype":"U8","shape":[1000000000],"data_offsets":[0,1000000000]}}"#;
    let cases = [
        (100_000_001, &b"{"[..], "the limit is 100000000"),
        (u64::MAX, b"{", "the limit is 100000000"),
        (100_000_000, b"{", "is damaged"),
        (foreign.len() as u64, foreign, "without a `recipe` header"),
    ];
    let sandbox = CliSandbox::new();
    for (size, header, why) in cases {
        let path = sandbox.path("checkpoint.safetensors");
        fs::write(&path, [&size.to_le_bytes()[..], header].concat()).unwrap();
        // The rest is a hole, which takes no room.
        fs::File::options().write(true).open(path).unwrap().set_len(1_000_000_008 + header.len() as u64).unwrap();
        capped(&sandbox, "run adam_fp16 --device cpu --out . --resume").exits(1).says(why);
    }
}
