//! Files that are replaced whole, and what a killed writer leaves.

use std::fs::{self, File};

use recipe::internal::files::{partial_prefix, partials, replace_folder, write_atomic};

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

/// Linux cannot sync a device, so a link to one shows whether that is tried, and when.
#[test]
#[cfg(target_os = "linux")]
fn a_folder_takes_the_old_ones_place_only_once_all_its_files_are_synced() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("model");
    let replace = |text: &str, can_sync: bool| {
        replace_folder(&path, |new| {
            fs::create_dir(new.join("inner")).unwrap();
            fs::write(new.join("weights"), text).unwrap();
            let target = if can_sync { "../weights" } else { "/dev/null" };
            std::os::unix::fs::symlink(target, new.join("inner/link")).unwrap();
            Ok(())
        })
    };
    for (text, can_sync, kept) in [("first", true, "first"), ("second", false, "first"), ("third", true, "third")] {
        assert_eq!(replace(text, can_sync).is_ok(), can_sync);
        assert_eq!(fs::read_to_string(path.join("weights")).unwrap(), kept);
        assert!(partials(&path).is_empty());
    }
}
