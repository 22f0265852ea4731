//! Finds NVIDIA's libraries: in `EINFUSE_CUDA_LIBS`, then in the active Python environment, then the system.

use std::env;
use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// An open shared library. It is never closed, since NVIDIA's libraries do not survive that.
pub(crate) struct Library {
    handle: &'static libloading::Library,
    /// A bare file name if the system's loader found it.
    pub path: PathBuf,
}

impl Library {
    pub fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: opening runs the library's initialisers, and it is one that the user installed or named.
        match unsafe { libloading::Library::new(path) } {
            Ok(handle) => Ok(Self { handle: Box::leak(Box::new(handle)), path: path.into() }),
            Err(error) => Err(error.source().map_or_else(|| error.to_string(), ToString::to_string)),
        }
    }

    /// # Safety
    /// `F` must be the type of a pointer to the function.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller vouches for the type, and the library stays open.
        let symbol = unsafe { self.handle.get::<F>(name.as_bytes()) };
        symbol.map(|function| *function).map_err(|_| format!("{} has no {name}", self.path.display()))
    }

    pub fn address(&self, name: &str) -> Result<usize, String> {
        // SAFETY: any symbol can be read as an address.
        unsafe { self.function::<usize>(name) }
    }
}

/// A variable that names a path; empty counts as unset.
pub(crate) fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Opens the first of `names` in the first place that has one. The error says where the search went.
///
/// A library opens its companions by bare name, which fails outside the loader's path. So files beside it whose
/// names start with one of `companions` are opened first.
pub(crate) fn find(names: &[String], companions: &[&str]) -> Result<Library, String> {
    search(names, |file| open_with(file, companions))
}

/// Whether [`find`] would find one. It opens the file only if it has to ask the system's loader.
pub(crate) fn locate(names: &[String]) -> Result<(), String> {
    search(names, |file| if is_bare(file) { Library::open(file).map(drop) } else { Ok(()) })
}

/// `open` is given a file, or a bare name for the system's loader.
fn search<T>(names: &[String], open: impl Fn(&Path) -> Result<T, String>) -> Result<T, String> {
    let in_folders = |folders: Vec<PathBuf>| {
        let mut files = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
        files.find(|file| file.is_file()).map(|file| open(&file))
    };
    let chosen = path_variable("EINFUSE_CUDA_LIBS");
    in_folders(chosen.iter().cloned().collect())
        .or_else(|| in_folders(wheel_folders(sites())))
        .or_else(|| names.iter().find_map(|name| open(Path::new(name)).ok()).map(Ok))
        .or_else(|| in_folders(toolkit_folders()))
        .unwrap_or_else(|| {
            let shown =
                |place: Option<&PathBuf>| place.map_or("none".into(), |path| path.display().to_string());
            Err(format!(
                "no {} in EINFUSE_CUDA_LIBS ({}), the active Python environment ({}) or the system",
                names.join(" or "),
                shown(chosen.as_ref()),
                shown(sites().first())
            ))
        })
}

fn is_bare(file: &Path) -> bool {
    file.parent() == Some(Path::new(""))
}

fn open_with(file: &Path, companions: &[&str]) -> Result<Library, String> {
    for prefix in companions.iter().filter(|_| !is_bare(file)) {
        for companion in children(file.parent().unwrap_or(file), prefix) {
            // If the library needs one that fails here, it says so itself.
            let _ = Library::open(&companion);
        }
    }
    Library::open(file)
}

static SITES: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// For a process that is Python, and so knows where its packages are. It must come before the first search.
pub fn search_python_sites(sites: Vec<PathBuf>) {
    SITES.get_or_init(|| sites);
}

/// Where the active Python environment keeps its packages.
fn sites() -> &'static [PathBuf] {
    SITES.get_or_init(|| {
        let activated = path_variable("VIRTUAL_ENV").or_else(|| path_variable("CONDA_PREFIX"));
        activated.map_or_else(sites_of_python, |environment| sites_in(&environment))
    })
}

fn sites_in(environment: &Path) -> Vec<PathBuf> {
    children(&environment.join("lib"), "python").iter().map(|python| python.join("site-packages")).collect()
}

/// With nothing activated, only Python knows: it may be a shim, or install into the user's home.
fn sites_of_python() -> Vec<PathBuf> {
    let script = r"import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\n')";
    let answer = Command::new("python3").args(["-c", script]).output().map(|output| output.stdout);
    String::from_utf8_lossy(&answer.unwrap_or_default()).lines().map(PathBuf::from).collect()
}

fn wheel_folders(sites: &[PathBuf]) -> Vec<PathBuf> {
    sites.iter().flat_map(|site| children(&site.join("nvidia"), "")).map(|wheel| wheel.join("lib")).collect()
}

fn toolkit_folders() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(path_variable);
    let toolkits = named.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    let conda = path_variable("CONDA_PREFIX").map(|prefix| prefix.join("lib"));
    conda.into_iter().chain(toolkits.map(|toolkit| toolkit.join("lib64"))).collect()
}

/// The entries of a folder whose names start with `prefix`, in order.
fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = matching.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wheels_of_both_layouts_are_searched() {
        let environment = tempfile::tempdir().unwrap();
        let nvidia = environment.path().join("lib/python3.12/site-packages/nvidia");
        let folders = ["cu13/lib", "cuda_nvrtc/lib"].map(|wheel| nvidia.join(wheel));
        folders.iter().for_each(|folder| std::fs::create_dir_all(folder).unwrap());
        assert_eq!(wheel_folders(&sites_in(environment.path())), folders);
    }

    #[test]
    fn an_absent_library_says_where_it_was_sought() {
        let cause = find(&["libeinfuse-absent.so".into()], &[]).err().unwrap();
        assert!(cause.starts_with("no libeinfuse-absent.so in EINFUSE_CUDA_LIBS"), "{cause}");
    }
}
