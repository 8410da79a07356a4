//! Files that are replaced whole, and what a killed writer leaves.

use std::fs::{self, File};

use recipe::internal::files::{partial_prefix, partials, write_atomic};

#[test]
fn only_a_dead_writers_leftover_of_the_same_file_is_removed() {
    let folder = tempfile::tempdir().unwrap();
    let [path, other] = ["é".repeat(127), "other".into()].map(|name| folder.path().join(name));
    let [dead, alive, foreign] = [(&path, "dead"), (&path, "alive"), (&other, "dead")]
        .map(|(of, end)| folder.path().join(partial_prefix(of) + end));
    let files = [&dead, &alive, &foreign].map(|partial| File::create(partial).unwrap());
    files[1].lock().unwrap();
    write_atomic(&path, b"whole").unwrap();
    assert_eq!([dead, alive, foreign].map(|partial| partial.exists()), [false, true, true]);
    assert_eq!(fs::read(path).unwrap(), b"whole");
}

#[test]
fn writers_of_one_file_all_succeed_and_readers_see_it_whole() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("shared");
    std::thread::scope(|scope| {
        for writer in 0..4 {
            scope.spawn(move || {
                for _ in 0..25 {
                    write_atomic(path, &[writer; 10_000]).unwrap();
                    let bytes = fs::read(path).unwrap();
                    assert!(bytes == [bytes[0]; 10_000]);
                }
            });
        }
    });
    assert!(partials(path).is_empty());
}
