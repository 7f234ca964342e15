//! Rewrites a template so that MiniJinja itself computes on no value.
//!
//! `Hi {{ a.b + c }}` becomes `{{ "Hi " }}{{ a|__attribute("b")|__concatenate("+", c) }}`. Each statement stays in its
//! line, so that errors point into the original.

use minijinja::Value;
use minijinja::machinery::Span;
use minijinja::machinery::ast::{self, BinOpKind, CallArg, CompareOpKind, Expr, Spanned, Stmt, UnaryOpKind};
use minijinja::value::ValueKind;

use super::syntax;
use super::value::{Result, failure};

pub struct Rewritten {
    pub source: String,
    pub has_generation_blocks: bool,
}

pub fn rewrite(source: &str) -> Result<Rewritten> {
    let source = syntax::prepare(source)?;
    let mut rewriter = Rewriter {
        source: &source,
        output: String::new(),
        line: 1,
        can_leave_loop: false,
        has_generation_blocks: false,
    };
    rewriter.statement(&syntax::parse(&source)?)?;
    Ok(Rewritten { source: rewriter.output, has_generation_blocks: rewriter.has_generation_blocks })
}

struct Rewriter<'a> {
    source: &'a str,
    output: String,
    /// The line that `output` has reached.
    line: u16,
    /// Whether only `if` blocks lie between here and the innermost loop.
    can_leave_loop: bool,
    has_generation_blocks: bool,
}

fn unsupported<T>(what: &str) -> Result<T> {
    Err(failure(format!("{what} is not supported")))
}

impl Rewriter<'_> {
    fn statement(&mut self, statement: &Stmt<'_>) -> Result<()> {
        match statement {
            Stmt::Template(template) => self.statements(&template.children)?,
            // As an expression, text is paid for when it is printed.
            Stmt::EmitRaw(text) => self.emit(text.span(), &string_literal(text.raw)),
            Stmt::EmitExpr(emit) => self.emit(emit.span(), &self.expression(&emit.expr)),
            Stmt::IfCond(condition) => self.if_block("if", condition)?,
            Stmt::ForLoop(for_loop) => self.for_loop(for_loop)?,
            Stmt::Break(_) | Stmt::Continue(_) if !self.can_leave_loop => {
                return unsupported("break or continue inside of a with, set, filter or generation block");
            }
            Stmt::Break(tag) => self.tag(tag.span(), "break"),
            Stmt::Continue(tag) => self.tag(tag.span(), "continue"),
            Stmt::Set(set) => {
                let value = self.expression(&set.expr) + store_filter(&set.target);
                self.tag(set.span(), &format!("set {} = {value}", target(&set.target)));
            }
            Stmt::SetBlock(set) => {
                let filters = set.filter.as_ref().map(|filter| self.expression(filter)).unwrap_or_default();
                let head = format!("set {}{filters}{}", target(&set.target), store_filter(&set.target));
                self.block(set.span(), &head, &set.body, "endset")?;
            }
            Stmt::FilterBlock(block) => {
                let head = format!("filter {}", self.expression(&block.filter).trim_start_matches('|'));
                self.has_generation_blocks |=
                    matches!(&block.filter, Expr::Filter(filter) if filter.name == syntax::GENERATION_FILTER);
                self.tag(block.span(), &head);
                // In Jinja the block is a scope.
                self.block(block.span(), "with", &block.body, "endwith")?;
                self.tag(block.span(), "endfilter");
            }
            Stmt::WithBlock(block) => {
                let assignments =
                    join(&block.assignments, |(name, value)| format!("{} = {}", target(name), self.expression(value)));
                self.block(block.span(), &format!("with {assignments}"), &block.body, "endwith")?;
            }
            Stmt::Macro(definition) => {
                let head = format!("macro {}({})", definition.name, join(&definition.args, target));
                self.macro_block(definition.span(), &head, definition, "endmacro")?;
            }
            Stmt::CallBlock(block) => {
                let head = format!("call({}) {}", join(&block.macro_decl.args, target), self.call(&block.call));
                self.macro_block(block.span(), &head, &block.macro_decl, "endcall")?;
            }
            Stmt::AutoEscape(_) => return unsupported("the tag autoescape"),
            Stmt::Block(_) => return unsupported("the tag block"),
            Stmt::Do(_) => return unsupported("the tag do"),
            Stmt::Extends(_) => return unsupported("the tag extends"),
            Stmt::Import(_) | Stmt::FromImport(_) => return unsupported("the tag import"),
            Stmt::Include(_) => return unsupported("the tag include"),
        }
        Ok(())
    }

    fn statements(&mut self, statements: &[Stmt<'_>]) -> Result<()> {
        statements.iter().try_for_each(|statement| self.statement(statement))
    }

    fn if_block(&mut self, keyword: &str, block: &Spanned<ast::IfCond<'_>>) -> Result<()> {
        self.tag(block.span(), &format!("{keyword} {}", self.expression(&block.expr)));
        self.statements(&block.true_body)?;
        if let [Stmt::IfCond(next)] = &block.false_body[..] {
            return self.if_block("elif", next);
        }
        self.tag(block.span(), "else");
        self.statements(&block.false_body)?;
        self.tag(block.span(), "endif");
        Ok(())
    }

    fn for_loop(&mut self, block: &Spanned<ast::ForLoop<'_>>) -> Result<()> {
        let mut head = format!("for {} in {}|__iterate", target(&block.target), self.expression(&block.iter));
        if let Some(condition) = &block.filter_expr {
            head += &format!(" if {}", self.expression(condition));
        }
        if block.recursive {
            head += " recursive";
        }
        self.report(block.span(), "none|__enter_loop");
        self.tag(block.span(), &head);
        if let Expr::Var(item) = &block.target {
            self.report(block.span(), &format!("{}|__start_iteration", item.id));
        }
        self.body(&block.body, true)?;
        if !block.else_body.is_empty() {
            self.tag(block.span(), "else");
            self.statements(&block.else_body)?;
        }
        self.tag(block.span(), "endfor");
        self.report(block.span(), "none|__leave_loop");
        Ok(())
    }

    fn macro_block(&mut self, span: Span, head: &str, definition: &ast::Macro<'_>, end: &str) -> Result<()> {
        self.emit(span, r#"""|__define"#);
        self.tag(span, head);
        // A default may use the parameters before it, which MiniJinja's own cannot see.
        let optional = &definition.args[definition.args.len() - definition.defaults.len()..];
        for (parameter, default) in optional.iter().zip(&definition.defaults) {
            let name = target(parameter);
            self.tag(span, &format!("set {name} = {name} if {name} is defined() else {}", self.expression(default)));
        }
        self.body(&definition.body, false)?;
        self.tag(span, end);
        Ok(())
    }

    /// A block that MiniJinja would leave open if a `break` jumped out of it.
    fn block(&mut self, span: Span, head: &str, body: &[Stmt<'_>], end: &str) -> Result<()> {
        self.tag(span, head);
        self.body(body, false)?;
        self.tag(span, end);
        Ok(())
    }

    fn body(&mut self, statements: &[Stmt<'_>], can_leave_loop: bool) -> Result<()> {
        let could_leave_loop = std::mem::replace(&mut self.can_leave_loop, can_leave_loop);
        self.statements(statements)?;
        self.can_leave_loop = could_leave_loop;
        Ok(())
    }

    /// Calls a filter that tells the [`Trace`](super::trace::Trace) where the template is. It prints nothing.
    fn report(&mut self, span: Span, expression: &str) {
        self.tag(span, &format!("if {expression}"));
        self.tag(span, "endif");
    }

    fn tag(&mut self, span: Span, content: &str) {
        self.move_to_line(span);
        self.output += &format!("{{% {content} %}}");
    }

    fn emit(&mut self, span: Span, expression: &str) {
        self.move_to_line(span);
        self.output += &format!("{{{{ {expression} }}}}");
    }

    fn move_to_line(&mut self, span: Span) {
        if span.start_line > self.line {
            self.output += &format!("{{#{}#}}", "\n".repeat(usize::from(span.start_line - self.line)));
            self.line = span.start_line;
        }
    }

    /// The result can be followed by a filter without further parentheses.
    fn expression(&self, expression: &Expr<'_>) -> String {
        match expression {
            Expr::Var(variable) => variable.id.to_owned(),
            Expr::Const(constant) => literal(&constant.value),
            Expr::List(list) => {
                let filter = if self.is_tuple(list) { "__tuple" } else { "__check" };
                format!("[{}]|{filter}", join(&list.items, |item| self.expression(item)))
            }
            Expr::Map(map) => {
                let keys_and_values = map.keys.iter().zip(&map.values).flat_map(|(key, value)| [key, value]);
                format!("[{}]|__dict", join(keys_and_values, |item| self.expression(item)))
            }
            Expr::GetAttr(get) => self.filter(&get.expr, "__attribute", &string_literal(get.name)),
            Expr::GetItem(get) => self.filter(&get.expr, "__item", &self.expression(&get.subscript_expr)),
            Expr::Slice(slice) => {
                let bounds = join([&slice.start, &slice.stop, &slice.step], |bound| {
                    bound.as_ref().map_or("none".to_owned(), |bound| self.expression(bound))
                });
                self.filter(&slice.expr, "__slice", &bounds)
            }
            Expr::UnaryOp(unary) => match unary.op {
                UnaryOpKind::Not => format!("(not {})", self.expression(&unary.expr)),
                UnaryOpKind::Neg => self.filter(&unary.expr, "__calculate", r#""neg", 0"#),
            },
            Expr::BinOp(binary) => self.binary(binary),
            Expr::Compare(chain) => {
                let links = join(&chain.ops, |link| {
                    format!("{:?}, {}", comparison_symbol(link.op), self.expression(&link.expr))
                });
                self.filter(&chain.expr, "__compare", &links)
            }
            Expr::IfExpr(choice) => format!("({})", self.conditional(choice)),
            Expr::Filter(filter) => {
                let input = filter.expr.as_ref().map(|input| self.expression(input)).unwrap_or_default();
                format!("{input}|{}({})", filter.name, self.arguments(&filter.args, ""))
            }
            Expr::Test(test) => {
                format!("{} is {}({})", self.expression(&test.expr), test.name, self.arguments(&test.args, ""))
            }
            Expr::Call(call) => self.call(call),
        }
    }

    fn filter(&self, input: &Expr<'_>, name: &str, arguments: &str) -> String {
        self.expression(input) + &format!("|{name}({arguments})")
    }

    fn binary(&self, binary: &ast::BinOp<'_>) -> String {
        let (filter, symbol) = match binary.op {
            BinOpKind::ScAnd | BinOpKind::ScOr => return format!("({})", self.logic(binary)),
            BinOpKind::Add => ("__concatenate", "+"),
            BinOpKind::Concat => ("__concatenate", "~"),
            BinOpKind::Sub => ("__calculate", "-"),
            BinOpKind::Mul => ("__calculate", "*"),
            BinOpKind::Div => ("__calculate", "/"),
            BinOpKind::FloorDiv => ("__calculate", "//"),
            BinOpKind::Rem => ("__calculate", "%"),
            BinOpKind::Pow => ("__calculate", "**"),
            BinOpKind::Eq => ("__compare", "=="),
            BinOpKind::Ne => ("__compare", "!="),
            BinOpKind::Lt => ("__compare", "<"),
            BinOpKind::Lte => ("__compare", "<="),
            BinOpKind::Gt => ("__compare", ">"),
            BinOpKind::Gte => ("__compare", ">="),
            BinOpKind::In => ("__compare", "in"),
        };
        self.filter(&binary.left, filter, &format!("{symbol:?}, {}", self.expression(&binary.right)))
    }

    /// A chain of `and`, or of `or`. It has no inner parentheses, since MiniJinja limits how deep those nest.
    fn logic(&self, binary: &ast::BinOp<'_>) -> String {
        let left = match &binary.left {
            Expr::BinOp(left) if std::mem::discriminant(&left.op) == std::mem::discriminant(&binary.op) => {
                self.logic(left)
            }
            // MiniJinja would fold `"" and "a"` into false, where Python gives the empty string.
            left => self.expression(left) + "|__identity",
        };
        let keyword = if matches!(binary.op, BinOpKind::ScAnd) { "and" } else { "or" };
        left + &format!(" {keyword} {}", self.expression(&binary.right))
    }

    fn conditional(&self, choice: &ast::IfExpr<'_>) -> String {
        let head = format!("{} if {}", self.expression(&choice.true_expr), self.expression(&choice.test_expr));
        match &choice.false_expr {
            Some(Expr::IfExpr(next)) => format!("{head} else {}", self.conditional(next)),
            Some(otherwise) => format!("{head} else {}", self.expression(otherwise)),
            None => head,
        }
    }

    fn call(&self, call: &ast::Call<'_>) -> String {
        match &call.expr {
            Expr::GetAttr(method) => {
                let arguments = format!("{}, {}", string_literal(method.name), self.arguments(&call.args, ""));
                self.filter(&method.expr, "__method", &arguments)
            }
            Expr::Var(name) if name.id == "loop" => format!("loop({})", self.arguments(&call.args, "|__iterate")),
            // A loop may be called under another name, and then goes through its argument.
            Expr::Var(name) => format!("{}({})", name.id, self.arguments(&call.args, "|__argument")),
            callee => format!("({})({})", self.expression(callee), self.arguments(&call.args, "|__argument")),
        }
    }

    /// Each plain positional argument is followed by `filter`.
    fn arguments(&self, arguments: &[CallArg<'_>], filter: &str) -> String {
        join(arguments, |argument| match argument {
            CallArg::Pos(value) => self.expression(value) + filter,
            CallArg::Kwarg(name, value) => format!("{name}={}", self.expression(value)),
            CallArg::PosSplat(values) => format!("*{}|list", self.expression(values)),
            CallArg::KwargSplat(values) => format!("**{}|__check", self.expression(values)),
        })
    }

    /// MiniJinja parses tuples as lists. Without parentheses, one has the span of its second item.
    fn is_tuple(&self, list: &Spanned<ast::List<'_>>) -> bool {
        let start = list.span().start_offset;
        let starts_with_bracket = self.source.as_bytes().get(start as usize) == Some(&b'[');
        !starts_with_bracket || list.items.first().is_some_and(|first| first.span().start_offset < start)
    }
}

/// What a value is assigned to: a name, an attribute of a namespace, or a tuple of those.
fn target(expression: &Expr<'_>) -> String {
    match expression {
        Expr::Var(variable) => variable.id.to_owned(),
        Expr::GetAttr(attribute) => format!("{}.{}", target(&attribute.expr), attribute.name),
        Expr::List(tuple) => format!("({})", tuple.items.iter().map(|item| target(item) + ",").collect::<String>()),
        _ => unreachable!("the parser allows no other target"),
    }
}

/// What a value goes through before it is assigned to `target`.
fn store_filter(target: &Expr<'_>) -> &'static str {
    match target {
        Expr::Var(_) => "",
        Expr::List(_) => "|__iterate|__store",
        _ => "|__store",
    }
}

fn comparison_symbol(comparison: CompareOpKind) -> &'static str {
    match comparison {
        CompareOpKind::Eq => "==",
        CompareOpKind::Ne => "!=",
        CompareOpKind::Lt => "<",
        CompareOpKind::Lte => "<=",
        CompareOpKind::Gt => ">",
        CompareOpKind::Gte => ">=",
        CompareOpKind::In => "in",
        CompareOpKind::NotIn => "not in",
    }
}

fn literal(value: &Value) -> String {
    match f64::try_from(value.clone()) {
        Ok(float) if value.kind() == ValueKind::Number && !value.is_integer() => {
            format!("{float:?}").replace("inf", "1e999")
        }
        _ => value.as_str().map_or_else(|| value.to_string(), string_literal),
    }
}

fn string_literal(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

fn join<T>(items: impl IntoIterator<Item = T>, write: impl FnMut(T) -> String) -> String {
    items.into_iter().map(write).collect::<Vec<_>>().join(", ")
}
