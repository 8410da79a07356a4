//! The readers of recipes, rules and checkpoints, on mutations of good input: each refuses with a message, or gives
//! something that works. The suite tries the same few every time, and `scripts/fuzz` tries new ones for minutes.

use std::cell::Cell;
use std::fmt::Debug;
use std::sync::LazyLock;
use std::time::Instant;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use recipe::internal::back::cuda::{Form, print};
use recipe::internal::front::library;
use recipe::internal::ir::Fusion;
use recipe::internal::verify::synthetic::SyntheticModel;
use recipe::{Device, Error, ErrorKind, ParamSpec, Recipe};

use crate::checkpoint::with_number;
use crate::harness::*;

const NUMBERS: &str = "0 1 2 -1 -0.0 0.5 3 1e-320 1e-45 1e39 1e308 1e999 inf -inf nan 0x10 1_0 4294967296 \
    9007199254740993 18446744073709551616 '2^53' 'step' '1/0' '0/0' '1/step' true [] [1,2] {} null 1979-05-27";
const WORDS: &str = "[ ] [[ ]] { } ( ) , . = ' \" ''' \\ # - ^ ** * / < == \u{feff} é 💥 \u{202e} \u{301} if then else \
    not and or let state per run tensor block row element all const in for default skip report exact nonnegative \
    sum mean norm rms amax sqrt clamp param grad factor t step steps lr rule source match group frozen rows head \
    'int8' 'bf16' '24bit' 'stochastic' 'none' 'magnitude' 'random' 'attempted' 'element' 'row' '{a,[!b]}*'";

static DEVICE: LazyLock<Device> = LazyLock::new(|| Device::cpu_with_threads(1));

/// Tries a property, which says whether its input was accepted, on `cases` inputs or for `RECIPE_TEST_FUZZ_SECONDS`.
fn fuzz<T: Debug>(cases: u32, inputs: impl Strategy<Value = T>, property: impl Fn(T) -> bool) {
    let (seconds, start) = (count_from("RECIPE_TEST_FUZZ_SECONDS", 0) as u64, Instant::now());
    let config = Config { cases, failure_persistence: None, max_shrink_time: 10_000, ..Config::default() };
    let [refused, accepted] = [0, 0].map(Cell::new);
    loop {
        let mut runner = match seconds {
            0 => TestRunner::new_with_rng(config.clone(), TestRng::deterministic_rng(RngAlgorithm::ChaCha)),
            _ => TestRunner::new(config.clone()),
        };
        let result = runner.run(&inputs, |input| {
            if property(input) { &accepted } else { &refused }.update(|count| count + 1);
            Ok(())
        });
        result.unwrap_or_else(|failure| panic!("{failure}"));
        if start.elapsed().as_secs() >= seconds {
            break;
        }
    }
    let [refused, accepted] = [refused, accepted].map(Cell::into_inner);
    println!("{accepted} accepted and {refused} refused in {} s", start.elapsed().as_secs());
    assert!(accepted.min(refused) > cases / 50, "the mutations are too mild or too wild");
}

/// Words, numbers and single other characters, which together are the text.
fn tokens(text: &str) -> Vec<String> {
    let in_word = |c: char| c.is_ascii_alphanumeric() || "_.".contains(c);
    let chars: Vec<char> = text.chars().collect();
    chars.chunk_by(|&a, &b| in_word(a) && in_word(b)).map(String::from_iter).collect()
}

/// One of the texts, with a few changes. Most keep its form, so that they get past the parser.
fn mutations(texts: Vec<String>) -> impl Strategy<Value = String> {
    let lines: Vec<String> = texts.iter().flat_map(|text| text.split_inclusive('\n')).map(String::from).collect();
    let [numbers, words] = [NUMBERS, WORDS].map(|list| select(list.split(' ').collect::<Vec<_>>()));
    let change = (0..18, any::<[Index; 2]>(), numbers, words, select(lines), any::<char>());
    (select(texts), vec(change, 1..=3)).prop_map(|(mut text, changes)| {
        for (kind, [here, there], number, word, line, character) in changes {
            let mut tokens = tokens(&(text + "\n"));
            let pick = |index: Index, fits: fn(char) -> bool| {
                let places: Vec<usize> = (0..tokens.len()).filter(|&n| tokens[n].starts_with(fits)).collect();
                if places.is_empty() { 0 } else { *index.get(&places) }
            };
            let (at, end) = (pick(here, |_| true), pick(here, |c| c == '\n'));
            let (digits, operator) = (pick(here, |c| c.is_ascii_digit()), pick(here, |c| "+-*/^".contains(c)));
            let [name, other] = [here, there].map(|index| pick(index, char::is_alphabetic));
            let stretch = at..tokens.len().min(at + 1 + there.index(8));
            match kind {
                0 | 1 => tokens[digits] = number.into(),
                2 => tokens[digits] = tokens[other].clone(),
                3 => tokens[name] = tokens[other].clone(),
                4 => tokens[name] = word.into(),
                5 => tokens[name] = format!("{}({}, {word})", ["sum", "rms", "amax", "max"][at % 4], tokens[name]),
                6 | 7 => tokens[end] += &line,
                8 => tokens[at] += word,
                9 => tokens[at].push(character),
                10 => drop(tokens.drain(stretch)),
                11 => tokens[at] = tokens[stretch].concat().repeat([2, 3, 40, 3000][end % 4]),
                12..15 => tokens[digits] = there.get(&["0", "1", "2", "0.5", "0.999", "1e-30", "1e30"]).to_string(),
                _ => tokens[operator] = there.get(&["+", "-", "*", "/", "^", "<", " and ", " or ", "* -"]).to_string(),
            }
            text = tokens.concat();
        }
        text
    })
}

/// The texts without their lines of comment, where a change would show nothing.
fn bare<'a>(texts: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let bare = |text: &str| text.split_inclusive('\n').filter(|line| !line.trim_start().starts_with('#')).collect();
    texts.into_iter().map(bare).collect()
}

fn specs(recipe: &Recipe) -> [ParamSpec; 3] {
    let shapes: [(&str, &[usize]); 3] = [("q_proj.lora_A.weight", &[4, 6]), ("rows", &[4, 3]), ("bias", &[5])];
    shapes.map(|(name, shape)| ParamSpec::new(name, shape, recipe.dtype()))
}

#[track_caller]
fn explains(error: &Error, kinds: &[ErrorKind]) {
    assert!(kinds.contains(&error.kind()) && (10..20_000).contains(&error.to_string().len()), "{error:?}");
}

fn take_steps(model: &mut Model) {
    for grad in [0.5, NAN, -2.0] {
        model.set_grads(&[&[grad], NONE, &[0.25]]);
        model.0.step().unwrap_or_else(|error| explains(&error, &[ErrorKind::Stalled]));
    }
    model.stats();
    model.0.optimizer.history().unwrap();
}

/// An accepted recipe prints as CUDA, steps, and takes its own checkpoint back unchanged.
fn works_or_is_refused(recipe: recipe::Result<Recipe>) -> bool {
    let built = recipe.and_then(|recipe| {
        assert!(print(&plan(&recipe, Fusion::Fused), Form::default()).text.is_ascii());
        SyntheticModel::new(builder(&recipe, &DEVICE), Default::default(), &specs(&recipe))
    });
    let Ok(mut model) = built.map(Model).map_err(|error| explains(&error, &[ErrorKind::Recipe, ErrorKind::Parameter]))
    else {
        return false;
    };
    take_steps(&mut model);
    let checkpoint = model.checkpoint();
    model.optimizer().take_warnings();
    model.optimizer().restore(&checkpoint).unwrap();
    assert_eq!((model.checkpoint(), model.optimizer().take_warnings()), (checkpoint, vec![]));
    true
}

#[test]
fn recipes() {
    let every_key = include_str!("../format1/recipe.toml").replace("blocks.rule", "adam_mini");
    let texts = bare(library::recipes().iter().map(|file| file.text).chain([every_key.as_str(); 4]));
    fuzz(400, mutations(texts), |text| works_or_is_refused(Recipe::parse(&text)));
}

#[test]
fn rules() {
    let texts = bare(library::rules().iter().map(|file| file.text).chain([include_str!("../format1/blocks.rule")]));
    let bases =
        ["", "precision.dtype=bf16 precision.state=int8 scaler=true reset.every=1"].map(|more| rule("adam", more));
    fuzz(400, (mutations(texts), any::<Index>()), |(text, base)| {
        let table = ["clip", "schedule"].into_iter().find(|kind| text.starts_with(kind)).unwrap_or("optimizer");
        works_or_is_refused(base.get(&bases).with(&format!("{table}.source"), text))
    });
}

/// A change to a checkpoint. All but the first two come with a right checksum, as from another program.
#[derive(Clone, Debug)]
enum Change {
    Bytes(Vec<(Index, u8)>, Option<Index>),
    Header(String),
    Description(String),
    Number(String, f64),
    Tensor(String, Vec<usize>),
}

#[test]
fn checkpoints() {
    let recipe = shipped("zclip_bf16", "scaler=true step.clock=attempted reset.every=2");
    let mut model = Model::new(builder(&recipe, &DEVICE), Default::default(), &specs(&recipe));
    take_steps(&mut model);
    let (good, file) = (model.checkpoint(), saved(&model.checkpoint()));
    let (header, data) = file[8..].split_at(u64::from_le_bytes(*file.first_chunk().unwrap()) as usize);
    let names: Vec<String> = good.names().map(String::from).collect();
    let numbers: Vec<String> =
        names.iter().filter(|name| name.contains("/run/") || name.ends_with("/step")).cloned().collect();
    let changes = prop_oneof![
        (vec(any::<(Index, u8)>(), 0..3), any::<Option<Index>>()).prop_map(|(flips, end)| Change::Bytes(flips, end)),
        mutations(vec![String::from_utf8(header.to_vec()).unwrap()]).prop_map(Change::Header),
        mutations(vec![good.metadata("optimizer").unwrap().into()]).prop_map(Change::Description),
        (select(numbers), proptest::num::f64::ANY).prop_map(|(name, value)| Change::Number(name, value)),
        (select(names), vec(0..7_usize, 0..3)).prop_map(|(name, shape)| Change::Tensor(name, shape)),
    ];
    fuzz(150, changes, |change| {
        let unsigned = |bytes: &[u8]| loaded(bytes).inspect(|checkpoint| assert_eq!(*checkpoint, good));
        let mut signed = good.clone();
        let checkpoint = match change {
            Change::Bytes(flips, end) => {
                let mut bytes = file.clone();
                flips.iter().for_each(|(at, bits)| *at.get_mut(&mut bytes) ^= bits);
                bytes.resize(end.map_or(file.len(), |end| end.index(file.len() + 100)), 0);
                unsigned(&bytes)
            }
            Change::Header(text) => unsigned(&[&(text.len() as u64).to_le_bytes(), text.as_bytes(), data].concat()),
            Change::Description(text) => {
                signed.set_metadata("optimizer", text);
                Ok(signed)
            }
            Change::Number(name, value) => Ok(with_number(&good, &name, value)),
            Change::Tensor(name, shape) => {
                signed.insert(&name, &shape, &vec![NAN; shape.iter().product()]).map(|()| signed)
            }
        };
        let mut model = Model::new(builder(&recipe, &DEVICE), Default::default(), &specs(&recipe));
        let before = model.checkpoint();
        let restored = checkpoint.and_then(|checkpoint| model.optimizer().restore(&checkpoint));
        match &restored {
            Ok(()) => take_steps(&mut model),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Checkpoint, "{error}");
                assert_eq!(model.checkpoint(), before);
            }
        }
        restored.is_ok()
    });
}
