/** A JSON object from the API. Its array fields are declared, so that callbacks on them are typed. */
type Item = Record<string, any> & Record<ArrayField, Item[]>;
type ArrayField = "boxes" | "candidates" | "flags" | "gaps" | "items" | "passes" | "pictures" | "reviews" | "tracks";
type Props = Record<string, any>;
type Values = Record<string, string>;
/** The parsed URL fragment. */
type Route = { page: string; gallery: string; filters: Values };
type Part = { name: string; blob: Blob };
/** The files and options of one submission. */
type Upload = { parts: Part[]; options: Values; title: string };
/** A function that renders a cell, for each heading of a table. */
type Columns = Record<string, (item: Item) => any>;
