// Whoever sees this page is signed out, and their results must not stay in the tab.

import { forget } from "./upload/keeping.js";

forget();
delete sessionStorage.reviewDrafts;
