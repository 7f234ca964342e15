//! The table of all that a rewritten template can call. Nothing gets into it without a [`Cost`].

use std::cmp::Ordering;
use std::sync::{Arc, Mutex, OnceLock};

use jiff::Zoned;
use minijinja::functions::Function;
use minijinja::value::{FunctionArgs, FunctionResult, Rest, ValueKind};
use minijinja::{Environment, State, Value, filters as builtin, tests as builtin_test};

use super::budget::{Budget, Cost, MAX_STEPS};
use super::syntax::GENERATION_FILTER;
use super::trace::Trace;
use super::value::{self, CollectionType, Result, as_dict, collection, collection_type, failure, has_length, iterate};
use super::{collections, filters, format, functions, methods, operators, print, text};
use crate::sync::lock;

/// An environment whose renderings draw on `budget` and report to `trace`.
pub fn new(budget: &Arc<Mutex<Budget>>, trace: &Arc<Mutex<Trace>>) -> Environment<'static> {
    let mut builder = Builder { environment: Environment::empty(), budget: Arc::clone(budget) };
    add_operators(&mut builder);
    add_reports(&mut builder, trace);
    add_text_filters(&mut builder);
    add_collection_filters(&mut builder);
    add_tests(&mut builder);
    builder.function("dict", functions::dict);
    builder.function("namespace", functions::namespace);
    builder.function("raise_exception", |message: &Value| Err::<Value, _>(failure(print::str(message)?)));
    builder.function("range", functions::range);
    // Renderings are compared with each other, so the time must not move between them.
    let now = OnceLock::new();
    builder.function("strftime_now", move |format: &str| functions::strftime(now.get_or_init(Zoned::now), format));

    let Builder { mut environment, budget } = builder;
    environment.set_debug(false);
    environment.set_fuel(Some(MAX_STEPS));
    // What a macro or a `set` block captures comes through here too.
    environment.set_formatter(move |output, _, value| {
        lock(&budget).pay_for_arguments(Cost::Linear, std::slice::from_ref(value))?;
        let text = print::str(value)?;
        lock(&budget).pay(text.len())?;
        Ok(output.write_str(&text)?)
    });
    environment
}

/// The filters that stand for syntax.
fn add_operators(builder: &mut Builder) {
    builder.filter("__argument", Cost::Lookup, |value: Value| value);
    builder.filter("__attribute", Cost::Constant, operators::attribute);
    builder.filter("__calculate", Cost::Linear, operators::calculate);
    builder.filter("__check", Cost::Linear, |value: Value| value);
    builder.filter("__compare", Cost::Linear, operators::compare_chain);
    builder.filter("__concatenate", Cost::Copy, operators::concatenate);
    builder.filter("__define", Cost::Definition, |value: Value| value);
    builder.filter("__dict", Cost::Linear, operators::dict_literal);
    builder.filter("__identity", Cost::Constant, |value: Value| value);
    builder.filter("__item", Cost::Lookup, operators::item);
    builder.filter("__iterate", Cost::Linear, iterate);
    builder.filter("__method", Cost::Linear, methods::call);
    builder.filter("__slice", Cost::Linear, operators::slice);
    builder.filter("__store", Cost::Copy, operators::store);
    builder.filter("__tuple", Cost::Linear, |items: Vec<Value>| collection(CollectionType::Tuple, items));
}

/// The filters with which a rewritten template says where it is. Each returns its input.
fn add_reports(builder: &mut Builder, trace: &Arc<Mutex<Trace>>) {
    let mut add = |name, report: fn(&mut Trace, &Value)| {
        let trace = Arc::clone(trace);
        builder.filter(name, Cost::Constant, move |value: Value| {
            report(&mut lock(&trace), &value);
            value
        });
    };
    add("__enter_loop", |trace, _| trace.enter_loop());
    add("__start_iteration", Trace::start_iteration);
    add("__leave_loop", |trace, _| trace.leave_loop());
    add(GENERATION_FILTER, |trace, body| trace.add_generation_block(body.clone()));
}

fn add_text_filters(builder: &mut Builder) {
    for name in ["capitalize", "lower", "upper"] {
        builder.filter(name, Cost::Linear, move |value: &Value| text::call(&print::str(value)?, name, &[]));
    }
    for name in ["e", "escape"] {
        builder.filter(name, Cost::Linear, filters::escape);
    }
    builder.filter("center", Cost::Linear, filters::center);
    builder.filter("float", Cost::Linear, filters::float);
    builder.filter("format", Cost::Linear, format::filter);
    builder.filter("indent", Cost::Linear, filters::indent);
    builder.filter("int", Cost::Linear, filters::int);
    builder.filter("replace", Cost::Linear, filters::replace);
    builder.filter("round", Cost::Linear, filters::round);
    builder.filter("safe", Cost::Linear, |value: &Value| print::str(value).map(Value::from_safe_string));
    builder.filter("string", Cost::Linear, filters::string);
    builder.filter("title", Cost::Linear, filters::title);
    builder.filter("tojson", Cost::Linear, print::tojson);
    builder.filter("trim", Cost::Linear, filters::trim);
    builder.filter("truncate", Cost::Linear, filters::truncate);
    builder.filter("wordcount", Cost::Linear, filters::wordcount);
    builder.filter("abs", Cost::Constant, builtin::abs);
}

fn add_collection_filters(builder: &mut Builder) {
    use collections::{generator, sized};

    for name in ["d", "default"] {
        builder.filter(name, Cost::Constant, collections::default);
    }
    for name in ["count", "length"] {
        builder.filter(name, Cost::Lookup, collections::length);
    }
    builder.filter("attr", Cost::Lookup, collections::attr);
    builder.filter("batch", Cost::PerItem, generator(sized(Value::from_function(builtin::batch))));
    builder.filter("dictsort", Cost::Linear, collections::dictsort);
    builder.filter("first", Cost::Lookup, |value: &Value| Ok(value::take(value, 1)?.pop().unwrap_or_default()));
    builder.filter("groupby", Cost::PerItem, collections::groupby);
    builder.filter("items", Cost::Linear, collections::items);
    builder.filter("join", Cost::PerItem, collections::join);
    builder.filter("last", Cost::Linear, collections::last);
    builder.filter("list", Cost::Linear, iterate);
    builder.filter("map", Cost::PerItem, generator(Value::from_function(builtin::map)));
    builder.filter("max", Cost::PerItem, collections::extreme(Ordering::Greater));
    builder.filter("min", Cost::PerItem, collections::extreme(Ordering::Less));
    builder.filter("reject", Cost::PerItem, generator(Value::from_function(builtin::reject)));
    builder.filter("rejectattr", Cost::PerItem, generator(Value::from_function(builtin::rejectattr)));
    builder.filter("reverse", Cost::Linear, collections::reverse);
    builder.filter("select", Cost::PerItem, generator(Value::from_function(builtin::select)));
    builder.filter("selectattr", Cost::PerItem, generator(Value::from_function(builtin::selectattr)));
    builder.filter("slice", Cost::PerItem, generator(sized(Value::from_function(builtin::slice))));
    builder.filter("sort", Cost::PerItem, collections::sort);
    builder.filter("sum", Cost::PerItem, collections::sum);
    builder.filter("unique", Cost::PerItem, generator(Value::from_function(builtin::unique)));
}

fn add_tests(builder: &mut Builder) {
    let comparisons: [(&str, &[&str]); 7] = [
        ("==", &["eq", "equalto"]),
        ("!=", &["ne"]),
        ("<", &["lt", "lessthan"]),
        ("<=", &["le"]),
        (">", &["gt", "greaterthan"]),
        (">=", &["ge"]),
        ("in", &[]),
    ];
    for (symbol, names) in comparisons {
        for &name in names.iter().chain([&symbol]) {
            builder
                .test(name, Cost::Linear, move |left: &Value, right: &Value| operators::compare(left, symbol, right));
        }
    }
    builder.test("boolean", Cost::Constant, builtin_test::is_boolean);
    builder.test("callable", Cost::Constant, is_callable);
    builder.test("defined", Cost::Constant, builtin_test::is_defined);
    builder.test("divisibleby", Cost::Linear, |value: &Value, divisor: &Value| {
        Ok(!operators::calculate(value, "%", divisor)?.is_true())
    });
    builder.test("escaped", Cost::Constant, builtin_test::is_safe);
    builder.test("even", Cost::Constant, builtin_test::is_even);
    builder.test("false", Cost::Constant, builtin_test::is_false);
    builder.test("filter", Cost::Linear, builtin_test::is_filter);
    builder.test("float", Cost::Constant, builtin_test::is_float);
    builder.test("integer", Cost::Constant, builtin_test::is_integer);
    builder.test("iterable", Cost::Constant, |value: &Value| has_length(value) || collection_type(value).is_some());
    builder.test("lower", Cost::Linear, |value: &Value| text::call(&print::str(value)?, "islower", &[]));
    builder.test("mapping", Cost::Constant, |value: &Value| as_dict(value).is_some());
    builder.test("none", Cost::Constant, builtin_test::is_none);
    builder.test("number", Cost::Constant, |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    builder.test("odd", Cost::Constant, builtin_test::is_odd);
    builder.test("sameas", Cost::Linear, builtin_test::is_sameas);
    builder.test("sequence", Cost::Constant, |value: &Value| {
        has_length(value) && !matches!(collection_type(value), Some(CollectionType::View(_)))
    });
    builder.test("string", Cost::Constant, builtin_test::is_string);
    builder.test("test", Cost::Linear, builtin_test::is_test);
    builder.test("true", Cost::Constant, builtin_test::is_true);
    builder.test("undefined", Cost::Constant, builtin_test::is_undefined);
    builder.test("upper", Cost::Linear, |value: &Value| text::call(&print::str(value)?, "isupper", &[]));
}

/// Functions, methods and macros, and Jinja's undefined value.
fn is_callable(value: &Value) -> bool {
    let is_macro = as_dict(value).is_none() && value.get_attr("caller").is_ok_and(|flag| !flag.is_undefined());
    is_macro || matches!(value.kind(), ValueKind::Plain | ValueKind::Undefined)
}

struct Builder {
    environment: Environment<'static>,
    budget: Arc<Mutex<Budget>>,
}

impl Builder {
    fn filter<R: FunctionResult, A: for<'a> FunctionArgs<'a>>(
        &mut self,
        name: &'static str,
        cost: Cost,
        function: impl Function<R, A>,
    ) {
        self.environment.add_filter(name, self.metered(cost, Value::from_function(function)));
    }

    fn test<R: FunctionResult, A: for<'a> FunctionArgs<'a>>(
        &mut self,
        name: &'static str,
        cost: Cost,
        function: impl Function<R, A>,
    ) {
        self.environment.add_test(name, self.metered(cost, Value::from_function(function)));
    }

    fn function<R: FunctionResult, A: for<'a> FunctionArgs<'a>>(
        &mut self,
        name: &'static str,
        function: impl Function<R, A>,
    ) {
        self.environment.add_function(name, self.metered(Cost::Linear, Value::from_function(function)));
    }

    /// Makes `function` pay for each call.
    fn metered(&self, cost: Cost, function: Value) -> impl Fn(&State, Rest<Value>) -> Result<Value> + use<> {
        let budget = Arc::clone(&self.budget);
        move |state, arguments| {
            lock(&budget).pay_for_arguments(cost, &arguments)?;
            let result = function.call(state, &arguments)?;
            lock(&budget).pay_for_result(cost, &result)?;
            Ok(result)
        }
    }
}
