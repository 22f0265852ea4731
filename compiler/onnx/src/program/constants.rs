//! The weights of a program, and the nodes that read nothing else.

use std::collections::{BTreeSet, HashMap};

use einfuse_core::Symbol;
use einfuse_ir::{Builder, Result};
use rustc_hash::FxHashMap;

use crate::emit::{Item, Scope};
use crate::graph::{Callee, Node};
use crate::tensor::Initializer;

/// One result of a recipe.
#[derive(Clone, Copy)]
pub(super) struct Constant {
    recipe: usize,
    result: usize,
}

enum Recipe {
    Weight(Symbol, Initializer),
    /// With what each name that the node reads stands for.
    Node(Node, Vec<(Symbol, Constant)>),
}

/// Each recipe comes after those that it reads.
#[derive(Default)]
pub(super) struct Constants(Vec<Recipe>);

/// The results of the recipes that one stage has lowered.
pub(super) type Lowered = HashMap<usize, Vec<Item>>;

impl Constants {
    pub fn add_weight(&mut self, name: Symbol, weight: Initializer) -> Constant {
        self.0.push(Recipe::Weight(name, weight));
        Constant { recipe: self.0.len() - 1, result: 0 }
    }

    /// If a node gives the same tensors in every run, adds them to the `known` names, and says so.
    pub fn add_node(&mut self, node: &Node, known: &mut FxHashMap<Symbol, Constant>) -> bool {
        let is_pure = matches!(node.callee, Callee::Operator(operator) if operator.gives_constants());
        let reads: Option<Vec<_>> = node.reads().map(|name| Some((name, *known.get(&name)?))).collect();
        let Some(reads) = reads.filter(|_| is_pure) else { return false };
        let (recipe, results) = (self.0.len(), node.outputs.iter().enumerate());
        known.extend(results.filter_map(|(result, &name)| Some((name?, Constant { recipe, result }))));
        self.0.push(Recipe::Node(node.clone(), reads));
        true
    }

    pub fn lower(
        &self,
        constant: Constant,
        lowered: &mut Lowered,
        scope: &Scope,
        builder: &mut Builder,
    ) -> Result<Item> {
        // An explicit stack, since a chain of nodes can be of any length.
        let (mut missing, mut pending) = (BTreeSet::new(), vec![constant.recipe]);
        while let Some(recipe) = pending.pop() {
            if !lowered.contains_key(&recipe)
                && missing.insert(recipe)
                && let Recipe::Node(_, reads) = &self.0[recipe]
            {
                pending.extend(reads.iter().map(|(_, read)| read.recipe));
            }
        }
        for recipe in missing {
            let mut scope = scope.inner();
            let results = match &self.0[recipe] {
                Recipe::Weight(name, weight) => {
                    scope.add_weight(builder, *name, weight)?;
                    vec![scope.get(*name)]
                }
                Recipe::Node(node, reads) => {
                    for &(name, Constant { recipe, result }) in reads {
                        scope.define(builder, name, lowered[&recipe][result].clone());
                    }
                    scope.add_node(builder, node)?;
                    node.outputs
                        .iter()
                        .map(|name| name.map_or(Item::Absent, |name| scope.get(name)))
                        .collect()
                }
            };
            lowered.insert(recipe, results);
        }
        Ok(lowered[&constant.recipe][constant.result].clone())
    }
}
