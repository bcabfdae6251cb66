//! A table that can be searched, sorted and paged. Only the rows of one page are rendered.

use maud::{Markup, html};

use super::Query;
use super::text::{amount, bytes, count};

const ROWS_PER_PAGE: usize = 50;
/// For a table that shares its page with several others.
const BRIEF_ROWS_PER_PAGE: usize = 10;

type Of<'a, T, V> = Box<dyn Fn(&T) -> V + 'a>;
/// Gets a row, and what is sought in lower case.
type Filter<'a, T> = Box<dyn Fn(&T, &str) -> bool + 'a>;

struct Column<'a, T> {
    title: &'static str,
    cell: Of<'a, T, Markup>,
    /// What a column of numbers is sorted by, the largest first.
    value: Option<Of<'a, T, f64>>,
}

/// Its state is in the query's fields `ID.find`, `ID.sort` and `ID.page`.
pub struct Table<'a, T> {
    id: &'static str,
    title: &'a str,
    rows: Vec<T>,
    rows_per_page: usize,
    is_sortable: bool,
    columns: Vec<Column<'a, T>>,
    search: Option<(&'static str, Filter<'a, T>)>,
    footer: Markup,
}

/// Whether `text` has `sought`, which is in lower case.
pub fn has(text: &str, sought: &str) -> bool {
    text.to_lowercase().contains(sought)
}

/// A field for the query's `key`. Without a script, sending it keeps the rest of the query.
pub fn search_form(query: &Query, key: &str, hint: &str) -> Markup {
    html! {
        form role="search" {
            input id=(key) name=(key) type="search" value=(query.get(key)) placeholder=(hint)
                aria-label=(hint) autocomplete="off" autocapitalize="none" spellcheck="false";
            @for (other, value) in query.fields().filter(|(other, _)| *other != key) {
                input type="hidden" name=(other) value=(value);
            }
        }
    }
}

impl<'a, T: 'a> Table<'a, T> {
    /// The rows are in the order in which they are shown until a visitor chooses another.
    pub fn new(id: &'static str, title: &'a str, rows: impl IntoIterator<Item = T>) -> Self {
        let (rows, columns, footer) = (Vec::from_iter(rows), Vec::new(), html! {});
        let (rows_per_page, is_sortable) = (ROWS_PER_PAGE, true);
        Self { id, title, rows, rows_per_page, is_sortable, columns, search: None, footer }
    }

    pub fn brief(self) -> Self {
        Self { rows_per_page: BRIEF_ROWS_PER_PAGE, ..self }
    }

    /// For the first rows of a longer list, which another order would misrepresent.
    pub fn in_fixed_order(self) -> Self {
        Self { is_sortable: false, ..self }
    }

    pub fn search(self, hint: &'static str, filter: impl Fn(&T, &str) -> bool + 'a) -> Self {
        Self { search: Some((hint, Box::new(filter))), ..self }
    }

    pub fn footer(self, footer: Markup) -> Self {
        Self { footer, ..self }
    }

    pub fn text(mut self, title: &'static str, cell: impl Fn(&T) -> Markup + 'a) -> Self {
        self.columns.push(Column { title, cell: Box::new(cell), value: None });
        self
    }

    pub fn count(self, title: &'static str, value: impl Fn(&T) -> u64 + Copy + 'a) -> Self {
        self.number(title, move |row| value(row) as f64, move |row| html! { (count(value(row))) })
    }

    pub fn amount(self, title: &'static str, value: impl Fn(&T) -> f64 + Copy + 'a) -> Self {
        self.number(title, value, move |row| html! { (amount(value(row))) })
    }

    pub fn bytes(self, title: &'static str, value: impl Fn(&T) -> f64 + Copy + 'a) -> Self {
        self.number(title, value, move |row| html! { (bytes(value(row))) })
    }

    pub fn number(
        mut self,
        title: &'static str,
        value: impl Fn(&T) -> f64 + 'a,
        cell: impl Fn(&T) -> Markup + 'a,
    ) -> Self {
        self.columns.push(Column { title, cell: Box::new(cell), value: Some(Box::new(value)) });
        self
    }

    pub fn render(mut self, query: &Query) -> Markup {
        let (total, sought) = (self.rows.len(), query.get(&self.key("find")).trim().to_lowercase());
        if let Some((_, filter)) = self.search.as_ref().filter(|_| !sought.is_empty()) {
            self.rows.retain(|row| filter(row, &sought));
        }
        let order = query.get(&self.key("sort"));
        let sorted = self.columns.iter().find(|column| self.is_sortable && column.title == order);
        if let Some(value) = sorted.and_then(|column| column.value.as_ref()) {
            self.rows.sort_by(|a, b| value(b).total_cmp(&value(a)));
        }
        let pages = self.rows.len().div_ceil(self.rows_per_page).max(1);
        let page = query.get(&self.key("page")).parse().unwrap_or(1).clamp(1, pages);
        let shown = self.rows.iter().skip((page - 1) * self.rows_per_page).take(self.rows_per_page);
        html! {
            section id=(self.id) {
                header {
                    h2 { (self.title) " " span.note { (count(total as u64)) } }
                    @if let Some((hint, _)) = self.search {
                        (search_form(&query.clone().without(&self.key("page")), &self.key("find"), hint))
                    }
                }
                @if self.rows.is_empty() {
                    p.note { @if total == 0 { "None." } @else { "Nothing matches." } }
                } @else {
                    table {
                        thead { tr { @for column in &self.columns { (self.head(column, query)) } } }
                        tbody { @for row in shown { (self.row(row)) } }
                    }
                }
                @if pages > 1 { (self.pager(query, page, pages)) }
                (self.footer)
            }
        }
    }

    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.id)
    }

    fn head(&self, column: &Column<'_, T>, query: &Query) -> Markup {
        if column.value.is_none() || !self.is_sortable {
            return html! { th.number[column.value.is_some()] scope="col" { (column.title) } };
        }
        let (key, start) = (self.key("sort"), query.clone().without(&self.key("page")));
        let is_sorted = query.get(&key) == column.title;
        let target = if is_sorted { start.without(&key) } else { start.with(&key, column.title) };
        html! {
            th.number scope="col" aria-sort=[is_sorted.then_some("descending")] {
                a href=(target.link()) { (column.title) }
            }
        }
    }

    /// On a narrow screen, each cell is shown under its `data-label`.
    fn row(&self, row: &T) -> Markup {
        html! {
            tr {
                @for Column { title, cell, value } in &self.columns {
                    td class=[value.as_ref().map(|_| "number")] data-label=(title) { (cell(row)) }
                }
            }
        }
    }

    fn pager(&self, query: &Query, page: usize, pages: usize) -> Markup {
        let last = self.rows.len().min(page * self.rows_per_page);
        let [first, last, all] =
            [(page - 1) * self.rows_per_page + 1, last, self.rows.len()].map(|it| count(it as u64));
        let steps = [
            ("First", 1),
            ("Previous", (page - 1).max(1)),
            ("Next", pages.min(page + 1)),
            ("Last", pages),
        ];
        html! {
            nav.pager id=(self.key("pages")) aria-label={ "Pages of " (self.title) } {
                span.note { (first) "–" (last) " of " (all) }
                // A step that leads nowhere stays a link, so that it can keep the focus.
                @for (label, to) in steps {
                    a href=(query.clone().with(&self.key("page"), to).link())
                        aria-disabled=[(to == page).then_some("true")] { (label) }
                }
            }
        }
    }
}
